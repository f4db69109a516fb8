"""The flags that a module was compiled with, from its `*.debug_options` or `*.config.pbtxt`.

Both files are protobuf text. The first lists the flags that differ from their defaults, and the
second lists them all.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

NVSHMEM = "xla_gpu_experimental_enable_nvshmem"
USER_BUFFERS = "xla_gpu_enable_nccl_user_buffers"
SYMMETRIC_BUFFERS = "xla_gpu_experimental_enable_nccl_symmetric_buffers"
# From jaxlib 0.11: symmetric buffers for chosen collectives, as in "allreduce:8192:f32".
SYMMETRIC_FILTERS = "xla_enable_nccl_symmetric_buffers_for_collectives"

_FIELD = re.compile(r"(?m)^[ \t]*(\w+): ([\w.-]+)\s*?$")
_FILTER = re.compile(rf"(?m)^[ \t]*{SYMMETRIC_FILTERS}:? \{{([^{{}}]*)\}}")


@dataclass(frozen=True)
class DumpedFlags:
    settings: Mapping[str, str]
    filters: tuple[Mapping[str, str], ...]  # each has some of collective, max_size_bytes, op_type

    def is_on(self, name: str) -> bool:
        return self.settings.get(name) == "true"


def read_flags(text: str) -> DumpedFlags | None:
    """None if `text` names none of XLA's flags, as when the dump has neither file."""
    text = "\n".join(text.splitlines())
    settings = {name: value for name, value in _FIELD.findall(text) if name.startswith("xla_")}
    filters = tuple(dict(_FIELD.findall(fields)) for fields in _FILTER.findall(text))
    return DumpedFlags(settings, filters) if re.search(r"(?m)^[ \t]*xla_\w+", text) else None
