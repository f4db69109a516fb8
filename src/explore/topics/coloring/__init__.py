"""Which buffers does XLA's GPU compiler put in collective memory, and is that safe?"""

from explore.topics.coloring.assignment import Allocation, Assignment
from explore.topics.coloring.checks import audit, check, explain
from explore.topics.coloring.compiler.compilation import compile_hlo, compile_jax
from explore.topics.coloring.compiler.toolchain import TARGETS, Target, XlaError
from explore.topics.coloring.differences import diff
from explore.topics.coloring.dump.loader import load_dump
from explore.topics.coloring.dump.requests import NVSHMEM, USER_BUFFERS
from explore.topics.coloring.experiments import compile_originals, find_nvshmem_limit, survey
from explore.topics.coloring.figures import show_allocations, show_graph, show_spaces
from explore.topics.coloring.hardware import execute_originals
from explore.topics.coloring.programs import PROGRAMS

__all__ = [
    "NVSHMEM",
    "PROGRAMS",
    "TARGETS",
    "USER_BUFFERS",
    "Allocation",
    "Assignment",
    "Target",
    "XlaError",
    "audit",
    "check",
    "compile_hlo",
    "compile_jax",
    "compile_originals",
    "diff",
    "execute_originals",
    "explain",
    "find_nvshmem_limit",
    "load_dump",
    "show_allocations",
    "show_graph",
    "show_spaces",
    "survey",
]
