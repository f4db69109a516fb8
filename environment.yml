# What conda supplies. Everything else comes from pyproject.toml, through pip (see the Makefile).
name: explore
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pytorch=2.9 # the CPU build where there is no GPU: gigabytes smaller than PyPI's
  - pocl-cpu # OpenCL on the CPU; the build on PyPI is too old for the newest processors
