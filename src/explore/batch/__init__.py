"""Executing notebooks and storing the runs. Private: the command line is the interface."""
