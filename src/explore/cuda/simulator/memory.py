"""An array in any address space: its bytes, which of them are defined, and who touched them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from explore.cuda.findings import NotModelled
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import UNSET, either
from explore.cuda.simulator.ordering import Message
from explore.cuda.simulator.program import Step
from explore.cuda.simulator.races import History, extended

MAX_BYTES = 1 << 30  # of one array, that a launch may touch
PAGE = 4096
_WIDEST = 8  # bytes in one element of an access
Namer = Callable[[int, int], str]  # names the element at a byte offset, given the size of one


class Buffer:
    """Shared memory has a copy for each block, and local memory one for each thread."""

    def __init__(
        self, space: str, size: int, element: Namer, copies: int = 1, contents: Array | None = None
    ) -> None:
        self.space, self.size, self.element = space, size, element
        self.valid: Any = None  # if a strided view leaves gaps, tells which offsets belong to it
        self.alignment = 16  # that its first byte is sure to have
        self.stride = -(-size // 16) * 16
        self.data = np.zeros(self.stride * copies, np.uint8)
        if contents is not None:
            self.data[: len(contents)] = contents
        self.cell = _WIDEST
        cells = len(self.data) // self.cell
        self.origins = np.full(cells, UNSET) if contents is None else None
        self.history = History(cells, space == "shared") if space in ("shared", "global") else None
        self.messages: dict[int, Message] = {}  # what a thread learns by reading a flag, by offset
        # For offsets, whether nothing had written there before the launch, if that can be.
        self.was_unwritten: Callable[[Array], Array] | None = None
        self.defined = np.zeros(len(self.data), bool)  # in that case, the bytes written since
        self.start = 0  # its address, less that of the middle of its slot
        # Of asynchronous writes (True) and reads: for each four bytes, how many, and the last step.
        self.in_flight: dict[bool, Array] = {}

    def place(self, offsets: Array) -> Array:
        """Where in `data` these offsets into the array are kept."""
        return offsets

    def offsets(self, places: Any) -> Any:
        """The inverse of `place`."""
        return places % self.stride

    def name(self, place: int, size: int) -> str:
        """The element that is kept at this place in `data`."""
        return self.element(int(self.offsets(place)), size)

    def note_written(self, places: Array, width: int, is_update: bool) -> None:
        """Only a `PagedBuffer` needs to know."""

    def words(self, places: Array, width: int) -> Array:
        return (places >> 2)[:, None] + np.arange(max(1, width // 4))

    def mark_in_flight(
        self, places: Array, width: int, writes: bool, more: int, step: Step | None = None
    ) -> None:
        if writes not in self.in_flight:
            self.in_flight[writes] = np.zeros((2, len(self.data) // 4), np.int32)
        (counts, steps), words = self.in_flight[writes], self.words(places, width).ravel()
        np.add.at(counts, words, np.int32(more))
        if step:
            steps[words] = step.index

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
        origins = self._tracked_origins(offsets, size)
        if self.was_unwritten:
            places = offsets[:, None] + np.arange(size)
            if (marks := self.was_unwritten(self.offsets(places)) & ~self.defined[places]).any():
                return either(origins, marks @ (1 << np.arange(size)))
        return origins

    def _tracked_origins(self, offsets: Array, size: int) -> Array | None:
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
        if self.was_unwritten:
            every_byte = int.from_bytes(b"\1" * size)
            self.defined.view(f"u{size}")[offsets >> size.bit_length() - 1] = every_byte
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


class PagedBuffer(Buffer):
    """An array in global memory, of which only the pages that are touched are held."""

    def __init__(self, size: int, element: Namer, read: Callable[[Array], Array]) -> None:
        """`read` gives the bytes of the pages with these numbers."""
        super().__init__("global", 0, element, contents=np.zeros(0, np.uint8))
        self.size, self._read = size, read
        self._table = np.zeros(size // PAGE + 1, np.int64)  # for each page, the end of its place
        self._pages = self._table[:0]  # for each place, its page
        self.written = np.zeros(0, np.uint8)  # 1 for a byte that was stored to, 2 if updated

    def place(self, offsets: Array) -> Array:
        pages, within = np.divmod(offsets, PAGE)
        if (new := np.unique(pages[self._table[pages] == 0])).size:
            start, self._pages = len(self._pages) * PAGE, np.append(self._pages, new)
            if (end := len(self._pages) * PAGE) > MAX_BYTES:
                raise NotModelled(
                    f"a launch that touches over {MAX_BYTES:,} bytes of one array (pass blocks=)"
                )
            if end > len(self.data):
                self._grow(2 * end)
            self.data[start:end] = self._read(new)
            self._table[new] = np.arange(start, end, PAGE) + PAGE
        return np.asarray(self._table[pages] - PAGE + within)

    def _grow(self, size: int) -> None:
        assert self.history
        self.data, self.written = extended(self.data, size), extended(self.written, size)
        self.in_flight = {key: extended(each, size // 4) for key, each in self.in_flight.items()}
        self.origins = None if self.origins is None else extended(self.origins, size // self.cell)
        self.defined = extended(self.defined, size)
        self.history.grow(size // self.cell)

    def offsets(self, places: Any) -> Any:
        return self._pages[places // PAGE] * PAGE + places % PAGE

    def note_written(self, places: Array, width: int, is_update: bool) -> None:
        self.written[places[:, None] + np.arange(width)] = 1 + is_update
