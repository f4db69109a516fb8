"""Q, K, V and dO from a .safetensors, .npz or .pt file. Nothing in a file is ever executed."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from explore.errors import InputError, one_line
from explore.topics.fp8.arguments import look_up, on_cpu
from explore.topics.fp8.entry_names import from_entries
from explore.topics.fp8.tensors import Tensors


@on_cpu()
def load(
    path: str | os.PathLike[str],
    *,
    keys: Mapping[str, str | None] | None = None,
    layout: str | None = None,
) -> Tensors:
    """Read q, k, v (or a packed qkv `[b, s, 3, h, d]`) and, if it is there, grad_out.

    These are read too: `causal`, `softmax_scale`, the lengths (`seqlens`, `cu_seqlens` or
    `attention_mask`), and the scales beside FP8 codes (`k_scale`, for K = codes * k_scale). Any
    entry that is not understood is an error, until `keys` names it or drops it.

    Args:
        path: A .safetensors, .npz, .pt or .pth file.
        keys: Which entry is which, where the names are unusual: {"q": "xq"}. {"q": "layer3.q"}
            chooses a whole layer, and {"window_size": None} goes without that entry.
        layout: The order of the axes batch, heads, seq and head_dim: "bhsd" or "bshd". By default
            it is what the file states, or else as for `Tensors`.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        what = "is a folder" if file.is_dir() else "does not exist"
        model = "" if file.suffix.lower() in _READERS else " For a model, use fp8.capture(name)."
        raise InputError(f"{file} {what}. Expected a .safetensors, .npz or .pt file.{model}")
    read = look_up(f"kind of file, for {file}:", file.suffix, _READERS)
    try:
        entries = read(file)
    except InputError:
        raise
    except Exception as error:  # each library has many ways to say that a file is damaged
        raise InputError(f"{file} is not a readable {file.suffix}: {one_line(error)}") from None
    try:
        return from_entries(entries, file.name, keys, layout)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _read_safetensors(file: Path) -> dict[str, Any]:
    import safetensors.torch

    entries: dict[str, Any] = {}
    with safetensors.safe_open(file, "pt") as opened:
        for name, text in (opened.metadata() or {}).items():  # where scalars go, as text
            if (name, text) == ("format", "pt"):  # the library's own mark
                continue
            try:
                entries[name] = json.loads(text.lower())
            except ValueError:
                entries[name] = text
    return entries | safetensors.torch.load_file(file)


def _read_npz(file: Path) -> Any:
    entries: dict[str, Any] = {}
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                entries[name] = archive[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                entries[name] = np.empty((), dtype=object)  # an error unless keys drops it
    if list(entries) == [f"arr_{i}" for i in range(len(entries))]:  # np.savez(path, q, k, v)
        return list(entries.values())
    return entries


def _read_pt(file: Path) -> Any:
    if torch.__version__ < "2.6":  # a TorchVersion, which compares as a version
        raise InputError(
            f"Before torch 2.6, a .pt file can run code even with weights_only. Upgrade, or save "
            f"{file} as .safetensors."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"holds a pickled {found[1]}" if found else "is damaged, or holds pickled objects"
        raise InputError(
            f"{file} {what}, and code is never unpickled. Save plain tensors: "
            "torch.save({'q': q, 'k': k, 'v': v, 'grad_out': grad_out}, path)."
        ) from None


_READERS: dict[str, Callable[[Path], Any]] = {
    ".safetensors": _read_safetensors,
    ".npz": _read_npz,
    ".pt": _read_pt,
    ".pth": _read_pt,
}
