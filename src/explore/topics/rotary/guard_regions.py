"""Memory with a guard region on each side, to see what a kernel writes that it should not."""

import contextlib
import mmap
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

FAR_STRIDE = 1 << 30  # fits in an int32, and twice it does not
_SMALLEST_GUARD = 1024
_HEADROOM = 3 << 30  # bytes; the three rows of a far arena span at least 4 GiB
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class NoRoomError(Exception):
    pass


def guard_size(reach: int) -> int:
    return -(-max(reach, _SMALLEST_GUARD) // 128) * 128  # keeps data aligned


class Arena:
    """`data` is `[rows, size]`, and lies between guards that are each at least `reach` long.

    All of it holds random numbers: a kernel that rotated a guard of NaNs or zeros in place would
    leave the same bits there. With `far`, there are three rows, 2^30 elements apart, and the
    two below them are watched too, since an offset that wraps at 32 bits lands there.
    """

    def __init__(
        self,
        name: str,
        size: int,
        reach: int,
        dtype: torch.dtype,
        device: str,
        random: torch.Generator,
        far: bool = False,
    ) -> None:
        self.name, self._size = name, size
        self._guard = guard = guard_size(reach)
        window, self._below = size + 2 * guard, 2 if far else 0
        if far:
            memory = _untouched(4 * FAR_STRIDE + window, dtype, device)
            self._watched = memory.as_strided((5, window), (FAR_STRIDE, 1))
        else:
            self._watched = torch.empty(1, window, dtype=dtype, device=device)
        wide = torch.promote_types(dtype, torch.float32)
        self._watched.copy_(torch.randn(self._watched.shape, dtype=wide, generator=random))
        self.data = self._watched[self._below :, guard : guard + size]
        self._before = self._watched

    def remember(self) -> None:
        self._before = self._watched.clone()

    def damage(self) -> str | None:
        """Where it differs from when it was remembered, in words."""
        bits = _BITS[self._watched.itemsize]
        changed = (self._watched.view(bits) != self._before.view(bits)).nonzero().cpu()
        if not len(changed):
            return None
        row, offset = int(changed[0, 0]) - self._below, int(changed[0, 1]) - self._guard
        if row < 0:
            place = f"{-(row * FAR_STRIDE + offset):,} before the start of"
        elif offset < 0:
            place = f"{-offset:,} before the start of"
        elif offset >= self._size:
            place = f"{offset - self._size + 1:,} past the end of"
        else:
            place = f"at offset {row * FAR_STRIDE + offset:,} in"
        count = (
            "one element changed,"
            if len(changed) == 1
            else f"{len(changed):,} elements changed, the first"
        )
        return f"{count} {place} the memory of {self.name}"

    def wrapped(self) -> bool:
        """Whether anything was written where an offset of 2^31 lands if it becomes -2^31."""
        return self._below > 0 and not torch.equal(self._watched[0], self._before[0])


def strays(arenas: Sequence[Arena]) -> list[str]:
    return list(filter(None, (arena.damage() for arena in arenas)))


@contextlib.contextmanager
def no_room_to_copy() -> Iterator[None]:
    """On Linux, make a copy of a far arena's whole storage fail, rather than fill the memory.

    `torch.compile` makes one when it meets an output that is a view of an input.
    """
    statm, before = Path("/proc/self/statm"), resource.getrlimit(resource.RLIMIT_AS)
    if statm.exists() and before[0] == resource.RLIM_INFINITY:
        in_use = int(statm.read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (in_use + _HEADROOM, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _untouched(elements: int, dtype: torch.dtype, device: str) -> Tensor:
    """On the CPU this takes addresses and no memory, apart from the pages that get touched."""
    size = elements * dtype.itemsize
    try:
        if device == "cpu":
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            return torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=dtype)
        return torch.empty(elements, dtype=dtype, device=device)
    except (OSError, RuntimeError):
        raise NoRoomError(
            f"offsets past 2^31 need {size / 2**30:.0f} GiB of address space on {device}; "
            "run it where that much is free"
        ) from None
