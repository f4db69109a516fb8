"""Memory from `torch.empty`, which is undefined until it is written.

Such a storage has a shadow, which follows a second world in which the memory began with every bit
flipped. A byte is unwritten while the two worlds differ in it. A kernel's store makes them agree.
One of torch's operators runs in both, so it needs no rule of its own, be it a copy or arithmetic.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from explore.cuda import private_apis
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.memory import PAGE, Buffer

_MOST_BYTES = 1 << 28  # more are neither filled nor copied, which would use that much memory
_NAN, _UNLIKELY = 0xFF, 0xA5  # in every byte of a new float, and of a new integer
_SAME = 0xFF
# They take a size from a tensor's elements, so flipped bits could ask for all the memory there is.
# torch's tag `dynamic_output_shape` will not do: `x[rows]` has it, and the last of these lacks it.
_SIZED_BY_VALUES = ("bincount.", "one_hot.", "repeat_interleave.Tensor", "repeat_interleave.self_T")


def memory_at(address: int, size: int) -> Array:
    """Unlike `Tensor.numpy`, this leaves torch free to resize the storage."""
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Shadow:
    """Of one storage. It begins with every byte unwritten."""

    def __init__(self, storage: Any) -> None:
        self.address, self.size = storage.data_ptr(), storage.nbytes()
        self.real = memory_at(self.address, self.size)
        self.seen = np.zeros(self.size, np.uint8)  # what each unwritten byte held when last seen
        self.alike = np.zeros(self.size, np.uint8)  # the bits in which the two worlds agree
        self.is_over = False  # everything counts as written

    def unwritten_in(self, part: Callable[[Array], Array]) -> Array:
        """If one of these bytes has changed, something writes out of our sight: assume it all."""
        for look in (_page(0), part):  # even a huge storage has its first page filled
            if (marked := look(self.alike) != _SAME).any():
                self.is_over |= bool((marked & (look(self.real) != look(self.seen))).any())
        return np.asarray(marked & (not self.is_over))

    def unwritten_at(self, addresses: Array) -> Array:
        """A byte may be written with the value that it had, so its whole page is looked at."""
        marked = self.alike.take(addresses - self.address, mode="clip") != _SAME
        for number in np.unique((addresses[marked] - self.address) // PAGE):
            self.unwritten_in(_page(number))
        return np.asarray(marked & (not self.is_over))

    def write(self, buffer: Buffer, address: int) -> None:
        """A kernel has run on a copy of the memory from this address on."""
        if np.count_nonzero(buffer.defined) >= self.size:
            self.is_over = True
        else:
            offsets = buffer.offsets(np.flatnonzero(buffer.defined))
            self.alike.put(offsets + (address - self.address), _SAME, mode="clip")


def _page(number: int) -> Callable[[Array], Array]:
    return lambda memory: memory[number * PAGE :][:PAGE]


def allocated(storage: Any, start: int, dtype: Any = None) -> None:
    """Its bytes from `start` on are new."""
    if start >= storage.nbytes():
        return
    old, new = getattr(storage, "shadow", None), Shadow(storage)
    is_kept = old and not old.is_over and old.size == start
    new.seen[:start], new.alike[:start] = (old.seen, old.alike) if old and is_kept else (0, _SAME)
    end = new.size if new.size <= _MOST_BYTES else PAGE  # the rest comes from the system as zeros
    new.real[start:end] = new.seen[start:end] = _UNLIKELY if "int" in str(dtype) else _NAN
    storage.shadow = new


def shadow_of(array: Any) -> Shadow | None:
    if not hasattr(array, "untyped_storage") or not private_apis.has_storage(array):
        return None
    shadow: Shadow | None = getattr(storage := array.untyped_storage(), "shadow", None)
    place = shadow and not shadow.is_over and (shadow.address, shadow.size)
    if shadow and place != (storage.data_ptr(), storage.nbytes()):
        shadow = storage.shadow = None
    return shadow


def bytes_in(tensor: Any) -> Array:
    """Which bytes of each element are unwritten."""
    if (shadow := shadow_of(tensor)) and tensor.numel():
        return shadow.unwritten_in(lambda memory: _bytes(tensor, memory))
    return np.zeros(0, bool)


def _bytes(tensor: Any, memory: Array | None = None) -> Array:
    """A last axis for each element's bytes, in its storage or in memory that is laid out alike."""
    size, storage = tensor.element_size(), tensor.untyped_storage()
    memory = memory_at(storage.data_ptr(), storage.nbytes()) if memory is None else memory
    shape, strides = (*tensor.shape, size), (*(size * step for step in tensor.stride()), 1)
    return np.ndarray(shape, np.uint8, memory, size * tensor.storage_offset(), strides)


def tensors_in(*values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif isinstance(value, sys.modules["torch"].Tensor):
            yield value


def follow(operator: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Run an operator of torch. Unless it can run in both worlds, what it writes is defined."""
    inputs = list(tensors_in(*args, *keywords.values()))
    if not all(map(private_apis.is_dense, inputs)):
        return operator(*args, **keywords)
    targets = list(tensors_in(private_apis.written_by(operator, args, keywords)))

    def outputs(returned: Any) -> list[Any]:
        distinct = {id(each): each for each in tensors_in(targets, returned)}.values()
        return [each for each in distinct if private_apis.is_dense(each) and each.numel()]

    torch, others = sys.modules["torch"], []
    is_small = all(each.nbytes <= _MOST_BYTES for each in inputs)
    is_small &= not operator.__name__.startswith(_SIZED_BY_VALUES)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with contextlib.ExitStack() as stack:
        if is_small and not is_random and [t for t in inputs if bytes_in(t).any()]:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # or the order of threads could differ between the two runs
            with contextlib.suppress(Exception), _in_the_other_world(inputs):
                others = [_bytes(each).copy() for each in outputs(operator(*args, **keywords))]
        returned = operator(*args, **keywords)
    for output in outputs(returned if others else ()):
        _note(output, others.pop(0) if others else None)
    return returned


@contextlib.contextmanager
def _in_the_other_world(inputs: Sequence[Any]) -> Iterator[None]:
    """It uses the same memory, so that aliases and alignments, and thus roundings, are the same."""
    saved = [(each, _bytes(each).copy()) for each in inputs if each.numel()]
    for tensor, contents in saved:
        if shadow := shadow_of(tensor):
            _bytes(tensor)[...] = contents ^ ~_bytes(tensor, shadow.alike)
    try:
        with private_apis.real_tensors():
            yield
    finally:
        for tensor, contents in saved:  # all of them: batch_norm writes more than it declares
            if (now := _bytes(tensor)).shape == contents.shape and (now != contents).any():
                now[...] = contents


def _note(output: Any, other: Array | None) -> None:
    """`output` has been written, and holds the bytes `other` in the other world."""
    real, shadow, storage = _bytes(output), shadow_of(output), output.untyped_storage()
    if other is not None and other.shape == real.shape and (other != real).any():
        if not shadow:
            shadow = storage.shadow = Shadow(storage)
            shadow.alike[:] = _SAME
        _bytes(output, shadow.seen)[...], _bytes(output, shadow.alike)[...] = real, ~(real ^ other)
    elif output.is_contiguous() and output.nbytes == storage.nbytes():
        storage.shadow = None
    elif shadow:
        _bytes(output, shadow.alike)[...] = _SAME
