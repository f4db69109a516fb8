"""Running a program one op at a time beside the CPU, to find the op that is wrong."""
