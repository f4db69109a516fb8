"""Kernels as source files, to edit or to take to a host that has no TVM."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from explore.errors import InputError
from explore.files import decode, write_atomically
from explore.topics.allreduce.kernels import TARGETS, Kernel, as_kernels

_LABEL = "// explore.topics.allreduce: "
_LABEL_LINE = re.compile(rf"(?m)^[ \t]*{re.escape(_LABEL)}(.*)$")
_MAX_FILE_BYTES = 1 << 20


def save(
    kernels: Kernel | Iterable[Kernel], folder: str | os.PathLike[str], *, overwrite: bool = False
) -> list[Path]:
    """Write each kernel's source, as in `sum_1x1x48.cu`. A last comment line says what it is.

    Args:
        kernels: One or several.
        folder: Created if it does not exist.
        overwrite: Whether to replace a file whose contents differ, such as one that was edited.
    """
    folder = Path(folder).expanduser()
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder, which gets a file for each kernel.")
    texts: dict[Path, str] = {}
    for kernel in as_kernels(kernels):
        name = f"{kernel.op}_{'x'.join(map(str, kernel.shape))}{TARGETS[kernel.target].suffix}"
        label = {key: getattr(kernel, key) for key in ("shape", "op", "target", "strategy")}
        path, text = folder / name, f"{kernel.source}\n{_LABEL}{json.dumps(label)}\n"
        if texts.setdefault(path, text) != text:
            raise InputError(f"Two different kernels would both be {path}. Use a folder for each.")
        if not overwrite and path.exists() and _read(path) != text:
            raise InputError(f"{path} exists and differs. Pass overwrite=True to replace it.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        write_atomically(path, text)
    return list(texts)


def load(path: str | os.PathLike[str]) -> list[Kernel]:
    """The kernels that `save` wrote, edited or not, from one file or a whole folder.

    Args:
        path: A .cu, .metal or .cl file, or a folder of them.
    """
    path, suffixes = Path(path).expanduser(), [target.suffix for target in TARGETS.values()]
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [_load_file(path)]
    files = [f for f in sorted(path.iterdir()) if f.suffix.lower() in suffixes and f.name[0] != "."]
    if not files:
        raise InputError(f"{path} has no {', '.join(suffixes)} file.")
    return [_load_file(file) for file in files]


def _load_file(path: Path) -> Kernel:
    text = _read(path)
    labels = list(_LABEL_LINE.finditer(text))
    if not labels:
        example = '{"shape": [1, 1, 48], "op": "sum", "target": "cuda", "strategy": "tree"}'
        raise InputError(
            f"{path} does not say what it computes. Add a line like: {_LABEL}{example}"
        )
    label = labels[-1]
    before, after = text[: label.start()], text[label.end() :]
    try:
        source = before + after if after.strip() else before.removesuffix("\n")
        return Kernel(source=source, **json.loads(label[1]))
    except (ValueError, TypeError) as error:
        line = before.count("\n") + 1
        raise InputError(f"{path}, line {line}: this label cannot be read. {error}") from None


def _read(path: Path) -> str:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES:,} bytes, the limit for a kernel.")
    # Outside ASCII there are only comments, so a byte that cannot be read changes no result.
    return re.sub(r"\r\n?", "\n", decode(path.read_bytes(), "replace"))
