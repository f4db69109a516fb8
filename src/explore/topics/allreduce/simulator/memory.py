"""Loads and stores, each checked for bounds and for races.

A race is one address, two threads, a write, and no barrier between. It is found from that order
alone, so it shows even though lock-step execution happens to give the right value.
"""

from typing import NamedTuple

import numpy as np

from explore.topics.allreduce.findings import NotModelled
from explore.topics.allreduce.simulator.block import Block
from explore.topics.allreduce.simulator.values import Array, Number, Type, either

MAX_ELEMENTS = 1 << 18  # of a shared or global array
MAX_PRIVATE_ELEMENTS = 1 << 22  # of a private array, over all threads
UNWRITTEN = -1
_READS_HELD = 64


class Buffer:
    """A variable or an array. A private one has a copy for each thread, laid end to end."""

    def __init__(self, block: Block, name: str, dtype: Type, size: int, space: str) -> None:
        self.block, self.name, self.size, self.space = block, name, size, space
        private = space == "private"
        total = size * block.size if private else size
        if total > (limit := MAX_PRIVATE_ELEMENTS if private else MAX_ELEMENTS):
            raise NotModelled(f"`{name}`, with {total:,} elements in all (the limit is {limit:,})")
        self.data = np.zeros(total, dtype)
        self.origin = np.full(total, UNWRITTEN)
        self._start = block.threads * size if private else 0
        self.history = None if private else History(self)

    def load(self, offset: Number) -> Number:
        block = self.block
        threads, addresses, stray = self._resolve(offset, "reads")
        if self.history:
            self.history.read(threads, addresses[threads])
        origin = self.origin[addresses]
        if not origin.any():
            return Number(self.data[addresses], stray)
        unwritten = block.undefined(
            block.active & (origin == UNWRITTEN),
            lambda t: f"reads {self.element(offset.data[t])}, which nothing has written",
        )
        return Number(self.data[addresses], either(either(origin.clip(0), unwritten), stray))

    def store(self, offset: Number, value: Number) -> None:
        threads, addresses, _ = self._resolve(offset, "writes")
        addresses = addresses[threads]
        if self.history:
            self.history.write(threads, addresses)
        origin = either(value.origin, self.block.doubt)
        self.data[addresses] = value.data[threads]
        self.origin[addresses] = 0 if origin is None else origin[threads]

    def element(self, index: int) -> str:
        return f"{self.name}[{index}]" if self.size > 1 or index else self.name

    def _resolve(self, offset: Number, verb: str) -> tuple[Array, Array, Array | None]:
        """The threads that may go ahead, every thread's address, and origins for those astray."""
        block, index = self.block, offset.data
        going = block.require_defined(offset.origin, f"is an index into {self.name}")
        inside = index.view(np.uint64) < self.size  # a negative index is a huge one
        stray = offset.origin
        if not inside.all():
            if (outside := going & ~inside).any():
                first = int(outside.argmax())
                message = f"{verb} {self.name}[{index[first]}], but its length is {self.size}"
                block.report("bounds", f"{block.name(first)} {message}", first)
                lost = block.undefined(outside, lambda _: f"reads outside {self.name}")
                going, stray = going & inside, either(stray, lost)
            index = np.where(inside, index, 0)
        return going.nonzero()[0], index + self._start, stray


class Pointer(NamedTuple):
    buffer: Buffer
    offset: Number  # int64, in elements
    inner: tuple[int, ...] = ()  # the shape of what it points at, within an array of arrays


class History:
    """Enough of a buffer's past to find a race on every address that has one.

    That is the last write, and the last read by each lane. If one warp's read displaces another's,
    the displaced one goes to an extra column: any later writer is in a different warp from one of
    the two, so that pair stands for all the rest.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.block, self.space = buffer, buffer.block, buffer.space
        self.writer, self.written = np.zeros((2, buffer.size), np.int32)
        self._last_write = self._last_read = 0
        self._reads: list[tuple[Array, Array, int]] = []  # filed only when a write needs them
        self._table: Array | None = None  # [reader or time, address, lane]

    def read(self, threads: Array, addresses: Array) -> None:
        self._against_writes(threads, addresses, "reads")
        self._last_read = self.block.tick()
        self._reads.append((threads, addresses, self._last_read))
        if len(self._reads) >= _READS_HELD:
            self._file_reads()

    def write(self, threads: Array, addresses: Array) -> None:
        self._against_writes(threads, addresses, "writes")
        if self._last_read > self.block.fenced[self.space]:
            reader, time = self._file_reads()[:, addresses]
            self._compare(threads[:, None], addresses[:, None], "writes", reader, time, "read")
        self._last_write = self.block.tick()
        self.writer[addresses], self.written[addresses] = threads, self._last_write
        if (self.writer[addresses] != threads).any():  # two threads in this very statement
            self._against_writes(threads, addresses, "writes")

    def _against_writes(self, threads: Array, addresses: Array, verb: str) -> None:
        if self._last_write > self.block.fenced[self.space]:
            writer, time = self.writer[addresses], self.written[addresses]
            self._compare(threads, addresses, verb, writer, time, "wrote")

    def _file_reads(self) -> Array:
        block = self.block
        if self._table is None:
            self._table = np.zeros((2, self.buffer.size, block.lanes + 1), np.int32)
        reader, when = self._table
        for threads, addresses, time in self._reads:
            if time < block.fenced[self.space]:
                continue
            slots = addresses, block.lane[threads]
            before = reader[slots], when[slots]
            reader[slots], when[slots] = threads, time
            for who, at in (before, (threads, np.full_like(threads, time))):
                displaced = (who != reader[slots]) & (at > block.fenced[self.space])
                spare = addresses[displaced], -1
                reader[spare], when[spare] = who[displaced], at[displaced]
        self._reads.clear()
        return self._table

    def _compare(
        self, threads: Array, addresses: Array, verb: str, others: Array, time: Array, did: str
    ) -> None:
        block = self.block
        if not (racing := block.unordered(self.space, others, time, threads)).any():
            return
        thread, address, other, when = (
            int(np.broadcast_to(column, racing.shape).flat[racing.argmax()])
            for column in (threads, addresses, others, time)
        )
        message = (
            f"{block.name(thread)} {verb} {self.buffer.element(address)}, which "
            f"{block.name(other)} {did} on line {block.lines[when]}, with no barrier between"
        )
        block.report("race", message, thread, other, other_line=block.lines[when])
