"""Does torch-xla get this function right, with functionalization on and with it off?"""

from explore.topics.split.checks import check, observe, survey
from explore.topics.split.figures import in_words, show_hlo, show_origins
from explore.topics.split.locator import locate
from explore.topics.split.probes import PROBES
from explore.topics.split.workaround import use_slices

__all__ = [
    "PROBES",
    "check",
    "in_words",
    "locate",
    "observe",
    "show_hlo",
    "show_origins",
    "survey",
    "use_slices",
]
