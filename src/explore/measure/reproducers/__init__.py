"""Writing a finding as a script that shows it again.

    scripts     `attach` puts a script on a Result, under a comment that names the finding
    sources     `Source.write` turns functions, classes and data into source
    literals    plain data as expressions
    arrays      tensors and arrays: listed if they are small, and otherwise drawn at random
    modules     torch modules
    paths       shortens absolute paths
    origins     finds the statement that made a value, and lifts it to a script's top level

A script goes into reports. So it holds source, small values and seeded random data, and never a
large tensor, a weight, a pickle, an absolute path or a secret. What it leaves out travels beside
it, as `Result.data`, which only `save_reproducer` writes.
"""
