"""Which buffers does XLA's GPU compiler put in collective memory, and is that safe?"""

from explore.topics.coloring.allocation_figure import show_allocations
from explore.topics.coloring.assignment import Allocation, Assignment
from explore.topics.coloring.auditing import audit, check
from explore.topics.coloring.compiling import compile_hlo
from explore.topics.coloring.dumps import load_dump
from explore.topics.coloring.explaining import explain
from explore.topics.coloring.graph_figure import show_graph
from explore.topics.coloring.lowering import compile_jax
from explore.topics.coloring.originals import compile_originals, execute_originals
from explore.topics.coloring.programs import PROGRAMS
from explore.topics.coloring.surveying import find_nvshmem_limit, survey
from explore.topics.coloring.tables import show_spaces
from explore.topics.coloring.targets import TARGETS, Target
from explore.topics.coloring.toolchain import NVSHMEM, USER_BUFFERS, XlaError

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
    "execute_originals",
    "explain",
    "find_nvshmem_limit",
    "load_dump",
    "show_allocations",
    "show_graph",
    "show_spaces",
    "survey",
]
