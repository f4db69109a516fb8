"""Q, K, V and dO from a file or a dict: which entry is which. Nothing in a file is executed."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explore.errors import InputError, nearest, one_line
from explore.topics.fp8.arguments import Tensors, as_tensor, described, head_axis, look_up, on_cpu
from explore.topics.fp8.trtllm import pad, sequence_lengths
from explore.words import some

Keys = Mapping[str, str | None]
_NAMES = {
    "q": ("q", "query", "queries", "query_states"),
    "k": ("k", "key", "keys", "key_states"),
    "v": ("v", "value", "values", "value_states"),
    "grad_out": ("grad_out", "do", "dout", "d_out", "grad_output", "grad_o"),
    "qkv": ("qkv",),
    "seqlens": ("seqlens", "seq_lens"),
    "cu_seqlens": ("cu_seqlens", "cu_seqlens_q"),
    "attention_mask": ("attention_mask", "attn_mask", "mask"),
    "causal": ("causal", "is_causal"),
    "softmax_scale": ("softmax_scale", "sm_scale"),
    **{
        f"{x}_scale": (f"{x}_scale", f"{x}_descale", f"descale_{x}", f"{x}_scale_inv")
        for x in ("q", "k", "v")
    },
}
# Entries that change nothing: outputs, and what the tensors' shapes show.
_HARMLESS = re.compile("o|out|(attn_)?output|d[qkv]|(softmax_)?lse|max_seqlen(_[qk])?|enable_gqa")
# Options that the kernel lacks, each with the value that turns it off.
_OFF = {"dropout_p": 0, "softcap": 0, "window_size": -1, "attn_bias": 0}
_LAYOUT_ENTRIES = ("layout", "qkv_format", "qkv_layout", "tensor_layout")
_LAYOUTS = {"bhsd": "bhsd", "hnd": "bhsd", "bshd": "bshd", "nhd": "bshd", "bshd_bshd_bshd": "bshd"}
_LISTED = 12
_DEEPEST = 6


@on_cpu()
def load(
    path: str | os.PathLike[str], *, keys: Keys | None = None, layout: str | None = None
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


_READERS = {".safetensors": _read_safetensors, ".npz": _read_npz, ".pt": _read_pt, ".pth": _read_pt}


def from_entries(
    stored: Any, name: str, keys: Keys | None = None, layout: str | None = None
) -> Tensors:
    if not isinstance(keys := keys or {}, Mapping):
        raise InputError(f"keys must be a dict, as in {{'q': 'xq'}}; found {described(keys)}.")
    if isinstance(stored, tuple | list) and len(stored) in (3, 4) and not _nests(stored):
        stored = dict(zip(_NAMES, stored, strict=False))
    if not _nests(stored):
        raise InputError(f"Expected a dict with q, k, v and grad_out; found {described(stored)}.")
    entries = _wanted(dict(_flattened(stored)), keys)
    chosen = _choose(entries, keys)
    layout = _stated_layout(entries, layout)
    _require_all_understood(entries, chosen)
    parts = {role: as_tensor(repr(key), entries[key]) for role, key in chosen.items()}
    tensors, layout = _plain(parts, name, layout)
    options: dict[str, Any] = {}
    for role in "qkv":
        if (key := chosen.get(f"{role}_scale")) is None:
            continue
        scale = parts[f"{role}_scale"]
        is_fp8 = described(entries[chosen.get(role) or chosen["qkv"]]).startswith("float8")
        if not (is_fp8 or f"{role}_scale" in keys or (scale == 1).all()):
            raise InputError(
                f"{key!r} is there, but {role} is not FP8, so it may have been applied already. "
                f"Use fp8.load(path, keys={{'{role}_scale': {key!r}}}) to multiply by it, or None "
                "in its place to go without it."
            )
        options[role] = _dequantized(getattr(tensors, role), key, scale, layout)
    for role in {"causal", "softmax_scale"} & set(parts):
        if parts[role].numel() != 1:
            raise InputError(f"{role} must be a single value; found {described(parts[role])}.")
        options[role] = parts[role].item()
    counted = sequence_lengths(parts["cu_seqlens"]) if "cu_seqlens" in parts else None
    lengths = parts.get("seqlens", counted)
    if counted and not _same(lengths, counted):
        raise InputError("seqlens and cu_seqlens give different lengths.")
    if (mask := parts.get("attention_mask")) is not None:
        lengths, causal = read_mask(mask, len(tensors.k), tensors.k.shape[2], lengths)
        options["causal"] = causal or options.get("causal", False)
    tensors = replace(tensors, seqlens=lengths, **options)
    if tensors.q.shape[2] == tensors.k.shape[2]:
        return tensors
    by_name = {_last_part(key) for role, key in chosen.items() if role not in keys}
    if "cu_seqlens_q" in by_name:
        raise InputError(
            "cu_seqlens_q counts queries, and there are fewer of those than keys. Give the keys' "
            "lengths, as in keys={'cu_seqlens': 'cu_seqlens_k', 'cu_seqlens_q': None}."
        )
    if "is_causal" in by_name and parts["causal"]:
        raise InputError(
            "With fewer queries than keys, torch's is_causal puts the queries at the first keys, "
            "and the kernel puts them at the last. To get torch's, cut k and v to the length of q. "
            f"If k is a cache, use fp8.load(path, keys={{'causal': {chosen['causal']!r}}})."
        )
    return tensors


def _plain(parts: dict[str, Tensor], name: str, layout: str | None) -> tuple[Tensors, str | None]:
    """Unpacked and padded, without scales or options; and the layout that they were stored in."""
    data: dict[str, Any] = {r: parts[r] for r in ("q", "k", "v", "grad_out") if r in parts}
    packed, ends = parts.get("qkv"), parts.get("cu_seqlens")
    ragged = ends is not None and (parts["q"].ndim == 3 if packed is None else packed.ndim == 4)
    if packed is not None:
        if packed.ndim != 5 - ragged or packed.shape[-3] != 3:
            expected = "[batch, seq, 3, heads, head_dim]"
            raise InputError(f"qkv must be {expected}; found {list(packed.shape)}.")
        data |= dict(zip("qkv", packed.unbind(-3), strict=True))
    if ragged:
        data = {role: pad(x, ends) for role, x in data.items()}
    if (ragged or packed is not None) and head_axis(layout := layout or "bshd") == 1:
        raise InputError(f"Packed tensors have tokens before heads, but the layout is {layout!r}.")
    return Tensors(**data, layout=layout, name=name), layout


def _dequantized(codes: Tensor, key: str, scale: Tensor, layout: str | None) -> Tensor:
    """codes `[b, h, s, d]` times one scale, one for each head, or scales with all four axes."""
    if scale.numel() == 1:
        factor = scale.reshape(())
    elif scale.shape in (codes.shape[1:2], codes.shape[:2]):
        factor = scale[..., None, None]
    else:
        factor = scale.movedim(head_axis(layout), 1) if scale.ndim == 4 else scale
        sides = zip(factor.shape, codes.shape, strict=False)
        if factor.ndim != 4 or any(side not in (1, whole) for side, whole in sides):
            raise InputError(
                f"{key!r} must be one number, [heads], [batch, heads], or have four axes that "
                f"broadcast to its tensor; found {described(scale)}."
            )
    is_exponent = scale.dtype == torch.uint8
    if is_exponent or not (factor.float().isfinite() & (factor.float() > 0)).all():
        raise InputError(f"{key!r} must hold positive, finite floats; found {described(scale)}.")
    return codes * factor.cpu().float()


def _nests(value: Any) -> bool:
    """Whether it is a dict, or a list of them."""
    parts = value if isinstance(value, tuple | list) and value else [value]
    return all(isinstance(part, Mapping) for part in parts)


def _flattened(stored: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
        if _nests(value) and len(path) < _DEEPEST:
            yield from _flattened(value, (*path, str(key)))
        elif value is not None:
            yield ".".join((*path, str(key))), value


def _last_part(key: str) -> str:
    return re.split(r"[./]", key)[-1].casefold()


def _prefix(key: str) -> str:
    return re.sub(r"[^./]*\Z", "", key, count=1)


def _wanted(entries: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    """Without what `keys` drops, and the layers that it does not choose, which might lend a dO."""
    for role, key in keys.items():
        dismisses = key is None and any(role in (name, _last_part(name)) for name in entries)
        if role not in _NAMES and not dismisses:
            raise InputError(
                f"keys may name {', '.join(_NAMES)}, or set one of the file's entries to None; "
                f"found {role!r}."
            )
        if key is not None and key not in entries:
            hint = nearest(str(key), entries)
            raise InputError(f"There is no {key!r}.{hint} Found: {_listing(entries)}.")
    query = keys.get("q") or keys.get("qkv") or ""
    layers = {_prefix(key) for key in entries if _last_part(key) == _last_part(query)}
    others = tuple(layer for layer in layers if not _prefix(query).startswith(layer))
    dropped = {n for role in keys if keys[role] is None for n in (role, *_NAMES.get(role, ()))}
    return {
        key: x
        for key, x in entries.items()
        if key in keys.values() or not (key.startswith(others) or {key, _last_part(key)} & dropped)
    }


def _choose(entries: Mapping[str, Any], keys: Keys) -> dict[str, str]:
    """Which entry plays each role."""
    chosen = {role: key for role, key in keys.items() if key is not None}
    for role, names in _NAMES.items():
        matches = [key for key in entries if _last_part(key) in names and key not in keys.values()]
        unwanted = "qkv" in chosen if role in ("q", "k", "v") else role == "qkv" and "q" in chosen
        if role in keys or unwanted or not matches:
            continue
        if len(matches) > 1:
            raise InputError(
                f"Several entries could be {role}: {_listing({m: entries[m] for m in matches})}. "
                f"Choose with fp8.load(path, keys={{{role!r}: {matches[0]!r}}})."
            )
        chosen[role] = matches[0]
    if "qkv" not in chosen and (absent := [role for role in "qkv" if role not in chosen]):
        raise InputError(
            f"Nothing is called {' or '.join(absent)}. Expected q, k, v and optionally grad_out, "
            f"or a packed qkv. Found: {_listing(entries)}. For other names, use "
            f"fp8.load(path, keys={{{absent[0]!r}: name}})."
        )
    return chosen


def _stated_layout(entries: Mapping[str, Any], layout: str | None) -> str | None:
    for key, x in entries.items():
        if _last_part(key) in _LAYOUT_ENTRIES:
            stated = look_up(f"layout in {key!r}:", str(x), _LAYOUTS)
            if (layout := layout or stated).casefold() != stated:
                raise InputError(f"{key!r} is {str(x)!r}, but the layout is given as {layout!r}.")
    return layout


def _require_all_understood(entries: Mapping[str, Any], chosen: Keys) -> None:
    def is_understood(key: str, x: Any) -> bool:
        name = _last_part(key)
        if name == "cu_seqlens_k":
            return _same(x, entries.get(chosen.get("cu_seqlens") or ""))
        if name in _OFF:
            return _same(x, _OFF[name])
        return key in chosen.values() or name in _LAYOUT_ENTRIES or bool(_HARMLESS.fullmatch(name))

    if unknown := {key: x for key, x in entries.items() if not is_understood(key, x)}:
        raise InputError(
            f"Not understood, and it may change attention: {_listing(unknown)}. Give each its "
            f"role, as in fp8.load(path, keys={{'softmax_scale': name}}), or go without it, as in "
            f"keys={{{next(iter(unknown))!r}: None}}. The roles are {', '.join(_NAMES)}."
        )


def _same(x: Any, value: Any) -> bool:
    try:
        return bool((as_tensor("entry", x).float() == as_tensor("entry", value).float()).all())
    except (InputError, RuntimeError):  # it holds no numbers, or has another shape
        return False


def read_mask(mask: Tensor, batch: int, seq: int, seqlens: Any) -> tuple[list[int], bool]:
    """The lengths, and whether it is causal: all that the kernel can take from a mask.

    A mask is `[b, s]`, or broadcasts to `[b, h, s, s]`. Either 1 means visible, or it is added.
    """
    ones = bool(((mask == 0) | (mask == 1)).all()) and (mask.any() or not mask.is_floating_point())
    visible = mask == 1 if ones else mask == 0
    if visible.shape == (batch, seq):
        if batch == seq > 1 and visible.equal(torch.ones_like(visible).tril()):
            raise InputError("The mask may be padding or causal. Give it as [b, 1, s, s].")
        visible = visible[:, None, None]
    fits = 2 <= visible.ndim <= 4 and visible.shape[-1] == seq and visible.shape[-2] in (1, seq)
    visible = visible.reshape(*[1] * (4 - visible.ndim), *visible.shape)
    fits = fits and bool((visible == visible[:, :1]).all())  # torch reads [b, s, s] as [h, s, s]
    if fits and len(visible) in (1, batch) and (ones or (mask[mask != 0] <= -1e4).all()):
        lengths = visible.any(2).sum(-1)[:, 0].expand(batch)
        if seqlens is not None and len(seqlens) == batch:
            lengths = lengths.minimum(torch.as_tensor(seqlens))
        real = (torch.arange(seq) < lengths[:, None])[:, None, None]
        if visible.shape[2] == 1 and (visible | ~real).all():
            return lengths.tolist(), False
        for causal in (False, True) if visible.shape[2] > 1 else ():
            pattern = torch.ones(seq, seq, dtype=torch.bool).tril(0 if causal else seq)
            if ((visible == pattern) | ~(real & real.mT)).all():
                return lengths.tolist(), causal
    raise InputError(
        f"The mask, {described(mask)}, must be padding at the end, causal, or both, for "
        f"{batch} sequences of {seq}, as [b, s] or [b, 1, s, s]: the kernel has no other. To go "
        "without it, use fp8.load(path, keys={'attention_mask': None})."
    )


def _listing(entries: Mapping[str, Any]) -> str:
    return some((f"{key!r} ({described(x)})" for key, x in entries.items()), _LISTED) or "nothing"
