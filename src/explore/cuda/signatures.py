"""The names and C++ types of a kernel's parameters, which its PTX no longer holds."""

import ctypes
import functools
import re
from dataclasses import dataclass

from explore.cuda.sources import without_comments

_QUALIFIERS = re.compile(
    r"\b(?:const|volatile|__restrict__|__restrict|restrict|__grid_constant__)\b"
)
# For each dtype, the C++ types whose elements it holds.
_ELEMENTS = {
    "float64": r"double[1-4]?",
    "float32": r"float[1-4]?",
    "float16": r"(?:__)?half2?|(?:c10|at)::Half|cutlass::half_t",
    "bfloat16": r"(?:__)?nv_bfloat162?|(?:c10|at)::BFloat16|cutlass::bfloat16_t",
    "float8_e4m3fn": r"__nv_fp8(?:x[24])?_e4m3|c10::Float8_e4m3fn",
    "float8_e5m2": r"__nv_fp8(?:x[24])?_e5m2|c10::Float8_e5m2",
    "bool": r"bool",
    "int16": r"(?:unsigned )?short|u?int16_t|ushort",
    "int32": r"(?:unsigned )?int|unsigned|u?int32_t|uint",
    "int64": r"(?:unsigned )?long(?: long)?(?: int)?|u?int64_t|size_t",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    declared: str = ""  # its C++ type without qualifiers, if that is known

    @property
    def is_pointer(self) -> bool:
        return self.declared.endswith("*")

    @property
    def dtype(self) -> str | None:
        """Of the number that it is or points at. Bytes, structs and typedefs have none."""
        base = self.declared.removesuffix("*")
        return next((name for name, types in _ELEMENTS.items() if re.fullmatch(types, base)), None)


@functools.cache
def demangle(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = ctypes.c_char_p
    text = function(name.encode(), None, None, ctypes.byref(ctypes.c_int()))
    return str(text.decode()).replace("(anonymous namespace)::", "") if text else name


def plain_name(symbol: str) -> str:
    """A variable's name as it was written, without its function or namespace."""
    return demangle(re.sub(r"_\$_\d+$|\$\d+$", "", symbol)).rpartition("::")[2]


def kernel_name(entry: str) -> str:
    """Such as rms_norm<__half, 4>."""
    return _split_call(demangle(entry))[0].removeprefix("void ")


def _split_call(text: str) -> tuple[str, list[str]]:
    """f<a, b>(c, d<e, f>) as what precedes its last brackets, and the items within them."""
    items: list[str] = []
    depth, end = 0, len(text) - 1
    for at in range(end, -1, -1) if text.endswith(")") else ():
        depth += (text[at] in ")>]") - (text[at] in "(<[")
        if not depth or (depth == 1 and text[at] == ","):
            items.insert(0, text[at + 1 : end].strip())
            end = at
        if not depth:
            return text[:at], [item for item in items if item not in ("", "void")]
    return text, []


def parameters(entry: str, count: int, source: str) -> tuple[Parameter, ...]:
    """Names come from the source. Types come from the mangled name, or else from the source too."""
    short = kernel_name(entry).partition("<")[0].rpartition("::")[2]
    heads = re.findall(rf"\b{re.escape(short)}\s*(\([^{{}};]*\))\s*\{{", without_comments(source))
    written = next((items for head in heads if len(items := _split_call(head)[1]) == count), [])
    pairs = [re.fullmatch(r"(.*?)(\w*)\s*(\[\w*\])?\s*(?:=.*)?", item, re.S) for item in written]
    names = [pair[2] for pair in pairs if pair and pair[1].strip()]
    types = _split_call(demangle(entry))[1] or [p[1] + ("*" if p[3] else "") for p in pairs if p]
    return tuple(
        Parameter(
            (len(names) == count and names[position]) or f"argument {position}",
            _tidy(types[position]) if len(types) == count else "",
        )
        for position in range(count)
    )


def _tidy(declared: str) -> str:
    return " ".join(_QUALIFIERS.sub("", declared).split()).replace(" *", "*")
