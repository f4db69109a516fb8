"""An array in any address space: its bytes, which of them are defined, and who touched them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import UNSET
from explore.cuda.simulator.ordering import Message
from explore.cuda.simulator.races import History

_WIDEST = 8  # bytes in one element of an access
Namer = Callable[[int, int], str]  # names the element at a byte offset, given the size of one


class Buffer:
    """Shared memory has a copy for each block, and local memory one for each thread."""

    def __init__(
        self,
        space: str,
        size: int,
        element: Namer,
        *,
        copies: int = 1,
        contents: Array | None = None,
        valid: Array | None = None,
        alignment: int = 16,
    ) -> None:
        self.space, self.size, self.element = space, size, element
        self.valid = valid  # the bytes that belong to it, if a strided view leaves gaps
        self.alignment = alignment  # that its first byte is sure to have
        self.stride = -(-size // 16) * 16
        self.data = np.zeros(self.stride * copies, np.uint8)
        if contents is not None:
            self.data[: len(contents)] = contents
        self.cell = _WIDEST
        cells = len(self.data) // self.cell
        self.origins = np.full(cells, UNSET) if contents is None else None
        self.history = History(cells, space == "shared") if space in ("shared", "global") else None
        self.messages: dict[int, Message] = {}  # what a thread learns by reading a flag, by offset

    def cells(self, offsets: Array, size: int, count: int = 1) -> Array:
        """The cells of `count` elements of `size` bytes at each offset, in a row for each."""
        if size < self.cell:
            parts, self.cell = self.cell // size, size
            if self.origins is not None:
                self.origins = self.origins.repeat(parts)
            if self.history:
                self.history.split_cells(parts)
        first = (offsets >> self.cell.bit_length() - 1)[:, None]
        return first if size * count == self.cell else first + np.arange(size * count // self.cell)

    def typed(self, dtype: np.dtype[Any], offsets: Array) -> tuple[Array, Array]:
        """The data as elements of this type, and the offsets as indices into it."""
        return self.data.view(dtype), offsets >> dtype.itemsize.bit_length() - 1

    def origins_at(self, offsets: Array, size: int) -> Array | None:
        if self.origins is None:
            return None
        cells = self.cells(offsets, size)
        if not (origins := self.origins[cells]).any():
            return None
        if size == self.cell:
            return origins[:, 0]
        bytes_of_cell = (1 << self.cell) - 1 << np.arange(0, size, self.cell)
        return np.asarray(origins.max(axis=1) & ~0xFF | ((origins != 0) * bytes_of_cell).sum(1))

    def set_origins(self, offsets: Array, size: int, origins: Array | None) -> None:
        if origins is None and self.origins is None:
            return
        if self.origins is None:
            self.origins = np.zeros(len(self.data) // self.cell, np.int64)
        if origins is None:
            cells = self.cells(offsets, size)
            self.origins[cells] = 0
            return
        affected = origins & (1 << size) - 1
        if ((affected != 0) & (affected != (1 << size) - 1)).any():
            self.cells(offsets, 1)  # part of an element is undefined, so track single bytes
        cells, starts = self.cells(offsets, size), np.arange(0, size, self.cell)
        self.origins[cells] = np.where(affected[:, None] >> starts & 1, origins[:, None] | 0xFF, 0)
