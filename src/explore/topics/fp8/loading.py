"""Q, K, V and dO from a .safetensors, .npz or .pt file. Nothing in a file is ever executed."""

import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from explore.errors import InputError, nearest, one_line
from explore.topics.fp8.casts import as_tensor, described
from explore.topics.fp8.formats import look_up
from explore.topics.fp8.tensors import Tensors

_NAMES = {
    "q": ("q", "query", "queries", "query_states"),
    "k": ("k", "key", "keys", "key_states"),
    "v": ("v", "value", "values", "value_states"),
    "grad_out": ("grad_out", "dO", "dout", "d_out", "grad_output", "grad_o"),
    "qkv": ("qkv",),
    "seqlens": ("seqlens",),
    "causal": ("causal", "is_causal"),
    "softmax_scale": ("softmax_scale", "sm_scale"),
}
_OUTPUTS = ("o", "out", "output", "attn_output", "dq", "dk", "dv")
_HEAD_AXIS = {"bhsd": 1, "bshd": 2}
_LISTED = 12
_DEEPEST = 6


def load(
    path: str | os.PathLike[str],
    *,
    keys: Mapping[str, str | None] | None = None,
    layout: str = "bhsd",
) -> Tensors:
    """Read q, k, v (or a packed qkv `[b, s, 3, h, d]`) and, if it is there, grad_out.

    Entries called `causal`, `seqlens` and `softmax_scale` are read too. `keys` names the entries
    where the usual names do not, as in {"q": "layer3.xq"}. `layout` is "bhsd" or "bshd".
    """
    file = Path(path).expanduser()
    if not file.is_file():
        what = "is a folder" if file.is_dir() else "does not exist"
        model = " For a model, use fp8.capture(name)." * (file.suffix.lower() not in _READERS)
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

    return safetensors.torch.load_file(file)


def _read_npz(file: Path) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                entries[name] = archive[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                entries[name] = np.empty((), dtype=object)  # an error only if it is asked for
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


def from_entries(
    stored: Any, name: str, keys: Mapping[str, str | None] | None = None, layout: str = "bhsd"
) -> Tensors:
    head_axis = look_up("layout", layout, _HEAD_AXIS)
    if isinstance(stored, tuple | list) and len(stored) in (3, 4):
        stored = dict(zip(_NAMES, stored, strict=False))
    if not isinstance(stored, Mapping):
        raise InputError(f"Expected a dict with q, k, v and grad_out; found {described(stored)}.")
    entries = dict(_flattened(stored))
    chosen = _choose(entries, keys or {})
    parts = {role: as_tensor(repr(key), entries[key]) for role, key in chosen.items()}
    if (packed := parts.pop("qkv", None)) is not None:
        if packed.ndim != 5 or packed.shape[2] != 3:
            expected = "[batch, seq, 3, heads, head_dim]"
            raise InputError(f"qkv must be {expected}; found {list(packed.shape)}.")
        parts |= dict(zip("qkv", packed.unbind(2), strict=True))
        head_axis = 2
    if "grad_out" not in parts and "grad_out" not in (keys or {}):
        _require_no_stray_gradient(entries, set(chosen.values()), parts["q"].shape)
    options: dict[str, Any] = {"seqlens": parts.pop("seqlens", None)}
    for role in {"causal", "softmax_scale"} & set(parts):
        if (value := parts.pop(role)).numel() != 1:
            raise InputError(f"{role} must be a single value; found {described(value)}.")
        options[role] = value.item()
    options |= {role: x.movedim(head_axis, 1) if x.ndim == 4 else x for role, x in parts.items()}
    return Tensors(**options, name=name)


def _flattened(stored: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in stored.items():
        if isinstance(value, Mapping) and len(path) < _DEEPEST:
            yield from _flattened(value, (*path, str(key)))
        elif value is not None:
            yield ".".join((*path, str(key))), value


def _last_part(key: str) -> str:
    return re.split(r"[./]", key)[-1].casefold()


def _choose(entries: Mapping[str, Any], keys: Mapping[str, str | None]) -> dict[str, str]:
    """Which entry plays each role."""
    chosen = {}
    for role, key in keys.items():
        if role not in _NAMES:
            raise InputError(f"keys may name {', '.join(_NAMES)}; found {role!r}.")
        if key is not None:
            if key not in entries:
                hint = nearest(str(key), entries)
                raise InputError(f"There is no {key!r}.{hint} Found: {_listing(entries)}.")
            chosen[role] = key
    for role, names in _NAMES.items():
        matches = [key for key in entries if _last_part(key) in map(str.casefold, names)]
        unwanted = "qkv" in keys if role in ("q", "k", "v") else role == "qkv" and "q" in chosen
        if role in keys or unwanted or not matches:
            continue
        if len(matches) > 1:
            raise InputError(
                f"Several entries could be {role}: {_listing({m: entries[m] for m in matches})}. "
                f"Choose with fp8.load(path, keys={{{role!r}: {matches[0]!r}, ...}})."
            )
        chosen[role] = matches[0]
    if "qkv" not in chosen and (absent := [role for role in "qkv" if role not in chosen]):
        raise InputError(
            f"Nothing is called {' or '.join(absent)}. Expected q, k, v and optionally grad_out, "
            f"or a packed qkv. Found: {_listing(entries)}. For other names, use "
            f"fp8.load(path, keys={{{absent[0]!r}: name}})."
        )
    return chosen


def _require_no_stray_gradient(entries: Mapping[str, Any], used: set[str], shape: Any) -> None:
    """Ranking the forward pass alone must not be the silent result of an unusual name."""
    for key, x in entries.items():
        if key not in used and _last_part(key) not in _OUTPUTS and getattr(x, "shape", 0) == shape:
            raise InputError(
                f"Nothing is called grad_out or dO, but {key!r} has the shape of q. Found: "
                f"{_listing(entries)}. Use fp8.load(path, keys={{'grad_out': {key!r}}}), or None "
                "in its place for the forward pass alone."
            )


def _listing(entries: Mapping[str, Any]) -> str:
    listed = [f"{key!r} ({described(x)})" for key, x in list(entries.items())[:_LISTED]]
    more = f" and {len(entries) - _LISTED:,} more" if len(entries) > _LISTED else ""
    return (", ".join(listed) or "nothing") + more
