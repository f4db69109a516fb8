"""Run a CUDA or Triton kernel as it is written, and check it for races, with or without a GPU."""

from explore.cuda.captures import capture
from explore.cuda.checks import check
from explore.cuda.compiler import compile
from explore.cuda.findings import NotModelled, StepLimit
from explore.cuda.launcher import launch

__all__ = ["NotModelled", "StepLimit", "capture", "check", "compile", "launch"]
