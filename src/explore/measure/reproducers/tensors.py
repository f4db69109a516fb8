"""A tensor's exact values as a Python expression: listed if they are few, compressed if not."""

import base64
import sys
import zlib
from collections.abc import Callable
from typing import Any

MOST_VALUES = 256  # that are listed for one array or container

Write = Callable[[Any], str]  # gives the expression of a value or a module, as `Source.write` does


def tensor(value: Any, write: Write, most_listed: int = MOST_VALUES) -> str:
    """An expression for a contiguous CPU tensor with the shape, dtype and values of `value`."""
    torch = sys.modules["torch"]
    shape, dtype = list(value.shape), f"dtype={write(value.dtype)}"
    if value.numel() == 0:
        return f"{write(torch)}.zeros({shape}, {dtype})"
    if value.numel() <= most_listed:
        return f"{write(torch)}.tensor({write(value.tolist())}, {dtype})"
    flat = value.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous()
    raw = compressed(flat.view(torch.uint8).numpy().tobytes(), write)
    return f"{write(torch)}.frombuffer(bytearray({raw}), {dtype}).reshape({shape})"


def compressed(raw: bytes, write: Write) -> str:
    """An expression for these bytes."""
    text = base64.b64encode(zlib.compress(raw)).decode()
    return f'{write(zlib)}.decompress({write(base64)}.b64decode("{text}"))'
