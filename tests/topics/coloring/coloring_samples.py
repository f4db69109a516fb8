"""Real dumps of samples/loop.hlo from three releases, and small programs that tests share."""

import functools
import shutil
from pathlib import Path

import pytest

from explore.topics import coloring

SAMPLES = Path(__file__).with_name("samples")
RELEASES = {"0.10.0": 1, "0.11.2": 1, "0.12.1": 7}  # to the collective color
LOOP = (SAMPLES / "loop.hlo").read_text()
NVSHMEM = {coloring.NVSHMEM: True}
USER_BUFFERS = {coloring.USER_BUFFERS: True}
NEEDS_COMPILER = [pytest.mark.needs("jaxlib"), pytest.mark.needs("jax_plugins")]


def text_file(release="0.10.0"):
    return next((SAMPLES / release).glob("*-buffer-assignment.txt"))


def proto_file(release="0.10.0"):
    return next((SAMPLES / release).glob("*.hlo.pb"))


def copied(release, folder):
    return Path(shutil.copytree(SAMPLES / release, folder, dirs_exist_ok=True))


def only(path):
    (assignment,) = coloring.load_dump(path).values()
    return assignment


@functools.cache
def compiled_program(name, *flags):
    """One of `PROGRAMS`, with these flags on. Tests share the compile."""
    return coloring.compile_hlo(coloring.PROGRAMS[name], flags=dict.fromkeys(flags, True))


def module(*lines, header=""):
    """An HLO module whose entry computation is `lines`, with an `add` for reductions."""
    body = "\n  ".join(lines)
    add = "add { x = f32[] parameter(0)  y = f32[] parameter(1)  ROOT s = f32[] add(x, y) }"
    return f"HloModule small{header}\n{add}\nENTRY main {{\n  {body}\n}}"


def verdicts(results):
    return {result.check.removeprefix("coloring/"): result.verdict for result in results}
