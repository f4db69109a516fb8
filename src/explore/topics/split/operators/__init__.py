"""Many small programs at once: the survey of operators and the fuzzer."""
