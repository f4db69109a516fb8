"""Is the GPU code that TVM generates for a cross-thread reduction right, and free of races?"""

from explore.topics.allreduce.checking import check, sweep
from explore.topics.allreduce.compiler import check_metal_callback, generate, script
from explore.topics.allreduce.edits import FAULTS, mend, plant
from explore.topics.allreduce.findings import NotModelled, StepLimit
from explore.topics.allreduce.kernels import SHAPES, Kernel, load, save
from explore.topics.allreduce.maps import show_costs, show_errors, show_strategies, show_verdicts
from explore.topics.allreduce.showing import show_hazard, show_lanes, show_source
from explore.topics.allreduce.simulation import simulate

__all__ = [
    "FAULTS",
    "SHAPES",
    "Kernel",
    "NotModelled",
    "StepLimit",
    "check",
    "check_metal_callback",
    "generate",
    "load",
    "mend",
    "plant",
    "save",
    "script",
    "show_costs",
    "show_errors",
    "show_hazard",
    "show_lanes",
    "show_source",
    "show_strategies",
    "show_verdicts",
    "simulate",
    "sweep",
]
