"""Writing a finding as a script that shows it again, with the source that it needs.

    scripts     `attach` puts a script on a Result, under a comment that names the finding
    sources     `Source.write` turns functions, classes and data into source
    tensors     a tensor's exact values, at any size
    modules     a `torch.nn.Module`, with its weights or with new ones
    pickles     a pickle for a script to carry, for what has no source

None of them writes a value that was taken from the environment.
"""
