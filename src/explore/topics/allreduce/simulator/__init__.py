"""A lock-step interpreter of one thread block, with a NumPy array lane for each thread.

launch                   binds the arguments and inspects the output: start here
preprocessor, parsing    CUDA, Metal or OpenCL text to a plain C syntax tree
statements, expressions  walk that tree, under a mask of the active threads
values                   C arithmetic, which carries along whether a value is undefined
memory                   bounds and races
intrinsics               barriers and shuffles
block                    the state that they share
"""
