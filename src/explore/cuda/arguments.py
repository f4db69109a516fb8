"""A launch's arguments, as the bytes of its parameters and copies of the memory that they point at.

Arrays that overlap share one allocation, so a kernel sees the same aliasing as on a GPU.
"""

import ctypes
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from explore.cuda import private_apis, unwritten
from explore.cuda.compiler import Kernel
from explore.cuda.signatures import Parameter
from explore.cuda.simulator import floats, ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.memory import PAGE, Buffer, PagedBuffer
from explore.errors import InputError
from explore.measure.nesting import leaves
from explore.words import dtype_name, plural

_MOST_COPIED = 1 << 26  # bytes of an allocation; of a larger one, only the pages that are touched
_ALIGNMENT = 16  # of every allocator, and of the widest access
_NARROW = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_tensor(value) or is_cupy(value)


def arrays_in(values: Iterable[Any]) -> list[Any]:
    return [leaf for _, leaf in leaves(tuple(values)) if is_array(leaf)]


@private_apis.real_tensors()
def snapshot(values: Iterable[Any]) -> Callable[[], None]:
    """A function that gives the arrays among `values` their present contents again."""
    saved = [(view, view.original().copy()) for view in (View("", a) for a in arrays_in(values))]

    @private_apis.real_tensors()
    def restore() -> None:
        for view, contents in saved:
            if view.original().tobytes() != contents.tobytes():
                view.write(..., contents)

    return restore


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_cupy(value: Any) -> bool:
    # Not isinstance, which fails while another thread is still importing CuPy.
    return type(value).__module__.partition(".")[0] == "cupy" and hasattr(value, "strides")


def address_of(array: Any) -> int:
    if _is_tensor(array):
        return int(array.data_ptr())
    return int(array.data.ptr if is_cupy(array) else array.ctypes.data)


def on_cpu(value: Any) -> Any:
    if _is_tensor(value):
        return value.detach().cpu()
    return value.get() if is_cupy(value) else value


def _as_integers(tensor: Any) -> Any:
    """NumPy lacks some of torch's dtypes, so a tensor travels as integers of the same size."""
    # Through `data`, since autograd does not notice what a kernel writes.
    return tensor.data.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))


class View:
    """One array argument, and where its copy lies in an allocation."""

    allocation: "Allocation"
    offset: int  # of its first element

    def __init__(self, name: str, array: Any) -> None:
        self.name, self.array, self.shape = name, array, tuple(array.shape)
        if _is_tensor(array):
            if array.device.type not in ("cpu", "cuda") or array.element_size() > 8:
                raise InputError(f"{name} is a {array.dtype} tensor on {array.device}: use NumPy.")
            self.dtype = np.dtype(f"i{array.element_size()}")
            self.strides = tuple(stride * self.dtype.itemsize for stride in array.stride())
        elif array.dtype.hasobject or not array.dtype.isnative:
            raise InputError(f"{name} has the dtype {array.dtype}, which a GPU cannot read.")
        else:
            self.dtype, self.strides = array.dtype, array.strides
        self.address = address_of(array)
        self.on_gpu = is_cupy(array) or bool(getattr(array, "is_cuda", False))
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        self.start = self.end = self.address
        if 0 not in self.shape:
            self.start += sum(step for step in reach if step < 0)
            self.end += sum(step for step in reach if step > 0) + self.dtype.itemsize

    def within(self, memory: Array) -> Array:
        """Its elements, in bytes that are laid out as its allocation is."""
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    def bytes_within(self, memory: Array) -> Array:
        """The same, with a last axis for the bytes of each element."""
        shape, strides = (*self.shape, self.dtype.itemsize), (*self.strides, 1)
        return np.ndarray(shape, memory.dtype, memory, self.offset, strides)

    def fills(self, size: int) -> bool:
        """Whether its elements take up this many bytes, side by side."""
        reach = self.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            reach *= length if stride == reach else 1
        return reach == size

    def original(self) -> Array:
        """The caller's own elements, or a copy of them if they are on a GPU."""
        if not _is_tensor(self.array):
            return np.asarray(on_cpu(self.array))
        if self.on_gpu or self.start == self.end:
            return np.asarray(_as_integers(self.array).to("cpu", copy=True).numpy())
        return np.ndarray(self.shape, self.dtype, self.raw(), 0, self.strides)

    def raw(self) -> Any:
        """The caller's own bytes from `start` to `end`, on their device."""
        size = self.end - self.start
        if is_cupy(self.array):
            pointer = self.array.data + (self.start - self.address)
            return sys.modules["cupy"].ndarray(size, "u1", pointer)
        if self.on_gpu:
            span = _as_integers(self.array).as_strided([size // self.dtype.itemsize], [1])
            return span.view(sys.modules["torch"].uint8)
        return unwritten.memory_at(self.start, size)

    def typed(self, contents: Array) -> Any:
        """As the caller's kind of array."""
        if _is_tensor(self.array):
            return sys.modules["torch"].from_numpy(contents).view(self.array.dtype)
        return contents

    def written(self, updates: bool = True) -> tuple[Any, Array]:
        """An index of the elements that may be new, and their contents. Atomics make `updates`."""
        if not (pages := self.allocation.pages):
            return ..., self.within(self.allocation.data).copy()
        offsets = pages.offsets(np.flatnonzero(pages.written if updates else pages.written == 1))
        _, byte, inside = self.locate(offsets)
        starts = np.unique((offsets - byte)[inside])
        places = pages.place((starts[:, None] + np.arange(self.dtype.itemsize)).ravel())
        return self.locate(starts)[0] or None, pages.data[places].view(self.dtype)

    def result(self) -> Any:
        """Its contents now, on the CPU, in its own dtype."""
        index, contents = self.written()
        if index is ...:
            return self.typed(contents)
        whole = self.original().copy()
        whole[index] = contents if len(contents) else whole[index]
        return self.typed(whole)

    def changed(self) -> bool:
        index, contents = self.written()
        return bool(contents.size) and (
            index is not ... or contents.tobytes() != self.original().tobytes()
        )

    def write(self, index: Any, contents: Array) -> None:
        if is_cupy(self.array):
            self.array[index] = sys.modules["cupy"].asarray(contents)
        elif self.on_gpu:
            integers = sys.modules["torch"].from_numpy(contents)
            _as_integers(self.array)[index] = integers.to(self.array.device)
        elif (original := self.original()).flags.writeable:
            original[index] = contents  # torch would refuse a view whose elements overlap
        else:
            raise InputError(f"The kernel writes to {self.name}, which is read-only.")

    def locate(self, offsets: Array) -> tuple[tuple[Array, ...], Array, Array]:
        """For bytes of the allocation: an element's index, the byte in it, and if there is one."""
        rest = offsets - self.offset + self.address - self.start
        index = [0 * offsets] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -abs(self.strides[axis])):
            if self.shape[axis] > 1 and (stride := self.strides[axis]):
                steps = np.clip(rest // abs(stride), 0, self.shape[axis] - 1)
                index[axis] = steps if stride > 0 else self.shape[axis] - 1 - steps
                rest = rest - steps * abs(stride)
        inside = (rest >= 0) & (rest < self.dtype.itemsize) & (self.end > self.start)
        return tuple(index), rest, inside


class Allocation:
    """A copy of the memory that some views share: as `data`, or else as `pages`."""

    def __init__(self, views: list[View], paged: bool | None) -> None:
        self.views, self.pages = views, None
        self.address = views[0].start // _ALIGNMENT * _ALIGNMENT  # a view keeps its misalignment
        self.size = max(view.end for view in views) - self.address
        self.shadow = next(filter(None, (unwritten.shadow_of(v.array) for v in views)), None)
        for view in views:
            view.allocation, view.offset = self, view.address - self.address
        # For byte offsets, whether they belong to an array, unless all do.
        self.valid: Any = None if any(view.fills(self.size) for view in views) else self._covers
        if self.size > _MOST_COPIED if paged is None else paged:
            self.pages = PagedBuffer(self.size, self.element, self._read)
            return
        self.data, valid = np.zeros(self.size, np.uint8), np.zeros(self.size, bool)
        for view in views:
            view.within(self.data)[...] = view.original()
            view.bytes_within(valid)[...] = True
        self.valid = None if valid.all() else valid.__getitem__

    def load(self) -> Buffer:
        """Hand it to the simulator, which then changes it in place."""
        self.buffer = self.pages or Buffer("global", self.size, self.element, contents=self.data)
        self.data, self.buffer.valid = self.buffer.data[: self.size], self.valid
        if shadow := self.shadow:
            self.buffer.was_unwritten = lambda at: shadow.unwritten_at(at + self.address)
        return self.buffer

    def write_back(self) -> None:
        for view in [view for view in self.views if view.changed()]:
            view.write(*view.written())
        if self.shadow and hasattr(self, "buffer"):  # it has none on a GPU
            self.shadow.write(self.buffer, self.address)

    def _covers(self, offsets: Array) -> Any:
        return np.any([view.locate(offsets)[2] for view in self.views], axis=0)

    def _read(self, pages: Array) -> Array:
        rows = np.zeros((len(pages), PAGE), np.uint8)
        for view in self.views:
            raw = view.raw()
            for row, at in zip(rows, pages * PAGE + self.address - view.start, strict=True):
                piece = on_cpu(raw[max(at, 0) : max(at + PAGE, 0)])
                row[max(-at, 0) :][: len(piece)] = piece
        return rows.ravel()

    def element(self, offset: int, width: int) -> str:
        """The element at a byte offset. A negative width asks for the words on a stray access."""
        for view in self.views if width > 0 else ():
            index, _, inside = view.locate(np.array(offset))
            if inside:
                return f"{view.name}{list(map(int, index))}" if index else view.name
        view = min(self.views, key=lambda view: abs(offset - view.offset))
        position, length = (offset - view.offset) // view.dtype.itemsize, int(np.prod(view.shape))
        in_gap = self.valid and 0 <= offset < self.size and not self.valid(np.array(offset))
        is_past_expanded = 0 <= position < length and offset >= view.end - self.address
        if in_gap or is_past_expanded:
            return f"{view.name}[{position}], which lies outside the view that was passed"
        return f"{view.name}[{position}], but its length is {length}"


Field = bytes | View  # a view stands for its address


class Arguments:
    """Each value is checked against its parameter. If `paged`, arrays are copied only on demand."""

    def __init__(self, kernel: Kernel, values: Sequence[Any], paged: bool | None) -> None:
        if len(values) != (count := len(kernel.parameters)):
            names = ", ".join(f"{p.declared} {p.name}".strip() for p in kernel.parameters)
            raise InputError(
                f"{kernel.name}({names}) takes {plural(count, 'argument')}, not {len(values)}."
            )
        slots = kernel.program.kernel.parameters
        self.fields = [
            _fields(*each) for each in zip(kernel.parameters, slots, values, strict=True)
        ]
        self.views = [each for fields in self.fields for each in fields if isinstance(each, View)]
        self.named = {view.name: view for view in self.views}
        overlapping: list[list[View]] = []
        for view in sorted(self.views, key=lambda v: (v.start == v.end, v.on_gpu, v.start)):
            last = overlapping[-1] if overlapping and view.start < view.end else []
            if any(each.on_gpu == view.on_gpu and view.start < each.end for each in last):
                last.append(view)
            else:
                overlapping.append([view])
        self.allocations = [Allocation(views, paged) for views in overlapping]

    def packed(self, addresses: dict[Allocation, int]) -> list[bytes]:
        """Each parameter's bytes, once every allocation has an address."""

        def pack(field: Field) -> bytes:
            if isinstance(field, bytes):
                return field
            return (addresses[field.allocation] + field.offset).to_bytes(8, "little")

        return [b"".join(map(pack, fields)) for fields in self.fields]


def _fields(parameter: Parameter, slot: ptx.Register | ptx.Variable, value: Any) -> list[Field]:
    kind = f"a {dtype_name(value.dtype)} array" if is_array(value) else repr(value)[:60]
    wanted = parameter.declared or f".{slot.type}"
    wrong = f"{parameter.name} is declared as {wanted}, but was given {kind}."
    is_struct = isinstance(slot, ptx.Variable)
    may_point = not is_struct and slot.size == 8 and slot.type != "f64" and not parameter.dtype
    if is_array(value) or value is None:
        if not (parameter.is_pointer or may_point):
            raise InputError(wrong)
        if value is None:
            return [bytes(8)]
        if not _holds(value, parameter.dtype):
            raise InputError(f"{wrong} Convert it to {parameter.dtype}.")
        return [View(parameter.name, value)]
    if parameter.is_pointer:
        raise InputError(f"{wrong} Pass an array, or None for a null pointer.")
    if isinstance(value, numbers.Real | np.bool_) and (not is_struct or parameter.dtype in _NARROW):
        try:
            return [_number(parameter, slot, value)]
        except (OverflowError, ValueError):
            raise InputError(f"{wrong} That does not fit.") from None
    if not isinstance(value, tuple | bytes | np.generic | ctypes.Structure):
        raise InputError(f"{wrong} A struct is a tuple of its fields." if is_struct else wrong)
    fields, _ = _struct(parameter.name, value)
    if (size := _size(fields)) != slot.size:
        raise InputError(
            f"{wrong} That makes {size} bytes, and the kernel takes {slot.size}. "
            "Give each field its type, as in np.int64(3)."
        )
    return fields


def _holds(array: Any, wanted: str | None) -> bool:
    """Integers may differ in sign, and may carry the bits of a type that NumPy lacks."""
    given = dtype_name(array.dtype).removeprefix("u")
    bits = {"bfloat16": "int16", "bool": "int8", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
    is_record = getattr(array.dtype, "names", None) or given.startswith("complex")
    return wanted is None or given in (wanted, bits.get(wanted)) or bool(is_record)


def _number(parameter: Parameter, slot: ptx.Register | ptx.Variable, value: Any) -> bytes:
    if name := _NARROW.get(parameter.dtype or ""):
        return floats.encode(name, floats.round_to(name, "rn", np.array([float(value)]))).tobytes()
    is_untyped = (
        slot.type[0] == "b" and not parameter.dtype and isinstance(value, float | np.floating)
    )
    if slot.type[0] == "f" or (parameter.dtype or "").startswith("float") or is_untyped:
        return np.array(value, f"f{slot.size}").tobytes()
    if int(value) != value:
        raise ValueError(value)
    is_signed = value < 0 or parameter.declared in ("short", "int", "long", "long long")
    return int(value).to_bytes(slot.size, "little", signed=bool(is_signed))


def _struct(name: str, value: Any) -> tuple[list[Field], int]:
    """The fields with C's padding, and their alignment. Python's numbers take 32 bits."""
    if is_array(value):
        return [View(name, value)], 8
    if value is None:
        return [bytes(8)], 8
    if isinstance(value, bytes | np.void | ctypes.Structure):
        return [value.tobytes() if isinstance(value, np.void) else bytes(value)], 1
    if isinstance(value, np.generic | int | float):
        typed: Any = {bool: np.bool_, int: np.int32, float: np.float32}.get(type(value), np.asarray)
        return [raw := typed(value).tobytes()], len(raw)
    if not isinstance(value, tuple):
        raise InputError(f"{name} must be a number, an array or a tuple, not {value!r}.")
    fields: list[Field] = []
    widest = 1
    for label, item in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
        inner, alignment = _struct(f"{name}.{label}", item)
        fields += [bytes(-_size(fields) % alignment), *inner]
        widest = max(widest, alignment)
    return [*fields, bytes(-_size(fields) % widest)], widest


def _size(fields: list[Field]) -> int:
    return sum(len(field) if isinstance(field, bytes) else 8 for field in fields)
