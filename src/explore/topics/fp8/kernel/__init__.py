"""The simulated FP8 attention kernel, and the fp64 run that it is measured against."""
