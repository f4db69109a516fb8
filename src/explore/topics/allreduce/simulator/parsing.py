"""CUDA, Metal or OpenCL text as a plain C syntax tree, by pycparser.

Each language's own keywords become C keywords that kernels never use, so the tree keeps them.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any

from pycparser import c_ast, c_lexer, c_parser

from explore.topics.allreduce.findings import NotModelled
from explore.topics.allreduce.simulator.intrinsics import INTRINSICS
from explore.topics.allreduce.simulator.preprocessor import definition, preprocess

SHARED, KERNEL = "_Atomic", "_Noreturn"

_EVERYWHERE = (
    "true 1; false 0; bool _Bool; constexpr const; alignas(n); __attribute__(a); __restrict; "
    "__restrict__; __inline; __inline__; "
    "FLT_MAX 0x1.fffffep127f; FLT_MIN 0x1p-126f; INFINITY (1.0f/0.0f); "
    "INT_MAX 2147483647; UINT_MAX 0xffffffffu"
)
_KEYWORDS = {
    "cuda": f"__global__ {KERNEL}; __shared__ {SHARED}; __device__; __host__; __forceinline__; "
    "__noinline__; __launch_bounds__(...); __align__(n); __ldg(p) (*(p)); __CUDACC__ 1; "
    "__CUDA_ARCH__ 900; __CUDACC_VER_MAJOR__ 12",
    "metal": f"kernel {KERNEL}; threadgroup {SHARED}; thread; device; constant const; "
    "mem_none 0; mem_threadgroup 1; mem_device 2; MAXFLOAT FLT_MAX",
    "opencl": f"__kernel {KERNEL}; kernel {KERNEL}; __local {SHARED}; local {SHARED}; __global; "
    "global; __private; private; __constant const; constant const; CLK_LOCAL_MEM_FENCE 1; "
    "CLK_GLOBAL_MEM_FENCE 2; MAXFLOAT FLT_MAX",
}
_MACROS = {
    target: dict(map(definition, f"{_EVERYWHERE}; {keywords}".split("; ")))
    for target, keywords in _KEYWORDS.items()
}
_TYPE_NAMES = {
    "uchar": "unsigned char",
    "ushort": "unsigned short",
    "uint": "unsigned",
    "ulong": "unsigned long",
    "size_t": "unsigned long",
    "int32_t": "int",
    "uint32_t": "unsigned",
    "int64_t": "long",
    "uint64_t": "unsigned long",
    "uint3": "struct uint3",
}
_TYPE_NAME = re.compile(rf"\b(?:{'|'.join(_TYPE_NAMES)})\b")
_NOT_C = re.compile(r'extern\s*"C"|using\s+namespace\s+metal\s*;|\b(?:metal|mem_flags)::')
_LINKAGE = re.compile(r'extern\s*"C"\s*\{')
_ATTRIBUTE = re.compile(r"\[(\[[^][]*\])\]")  # Metal's [[buffer(0)]] parses as an array's length
_MODELLED = (
    "ArrayDecl ArrayRef Assignment BinaryOp Break Case Cast Compound Constant Continue Decl "
    "DeclList Default DoWhile EmptyStatement ExprList For FuncCall FuncDecl FuncDef ID "
    "IdentifierType If InitList ParamList PtrDecl Return StructRef Switch TernaryOp TypeDecl "
    "Typedef Typename UnaryOp While"
)

# TVM spells out a thread's index at every use, and those spellings are half of what there is to
# parse. Each is read as one name, which stands for the index as an int.
AXES = {f"__thread_axis_{axis}": axis for axis in range(3)}
_THREAD_INDEX = re.compile(
    r"\(\(int\)threadIdx\.([xyz])\)|\(convert_int\(get_local_id\(([012])\)\)\)"
)

_REBOUND = re.compile(r"\bthreadIdx\b(?!\.)|__thread_axis_")


@dataclass(frozen=True)
class Program:
    target: str
    kernel: Any  # a FuncDef, as are the helpers
    helpers: dict[str, Any]
    declarations: list[Any]  # the constants and types at file scope


class _Lexer(c_lexer.CLexer):  # type: ignore[misc]
    """Some of pycparser's errors give no line, so this remembers how far it got."""

    line_reached = 1

    def token(self) -> Any:
        if token := super().token():
            self.line_reached = token.lineno
        return token


@functools.lru_cache(maxsize=8)
def parse(source: str, target: str) -> Program:
    if reserved := re.search(rf"\b({SHARED}|{KERNEL})\b", source):
        raise NotModelled(f"`{reserved[0]}`")
    text = _without_linkage_blocks(preprocess(source, _MACROS[target]))
    text = _NOT_C.sub(lambda found: "\n" * found[0].count("\n"), text)
    if target == "metal":
        text = _ATTRIBUTE.sub(r"\1", text)
    text = _shorten_thread_indices(text, target)
    names = sorted(set(_TYPE_NAME.findall(text)))
    prelude = "".join(f"typedef {_TYPE_NAMES[name]} {name};" for name in names)
    parser = c_parser.CParser(lexer=_Lexer)
    try:
        tree = parser.parse(prelude + text)
    except c_parser.ParseError as error:
        place = re.search(r":(\d+)(?::\d+)?:", str(error))
        where = at_line(source, int(place[1]) if place else parser.clex.line_reached)
        raise NotModelled(f"text that is not plain C{where}") from None

    functions: dict[str, Any] = {}
    for node in tree.ext:
        if isinstance(node, c_ast.FuncDef) and functions.setdefault(node.decl.name, node) != node:
            raise NotModelled(f"two functions called `{node.decl.name}`")
    kernels = [node for node in functions.values() if KERNEL in node.decl.funcspec]
    if len(kernels) != 1:
        raise NotModelled(f"a source with {len(kernels)} {target} kernels in place of one")
    callable_names = {*functions, *INTRINSICS[target]}
    for function in functions.values():
        _refuse_unknown(function.body, callable_names, source)
    declarations = [
        node
        for node in tree.ext
        if getattr(node, "name", None) and not isinstance(node.type, c_ast.FuncDecl)
    ]
    return Program(target, kernels[0], functions, declarations)


def _without_linkage_blocks(text: str) -> str:
    """`extern "C" { ... }` loses its braces."""
    if not _LINKAGE.search(text):
        return text
    characters, linkage = list(text), []
    for brace in re.finditer(r'(extern\s*"C"\s*)?[{}]', text):
        if opens := brace[0].endswith("{"):
            linkage.append(bool(brace[1]))
        if linkage and (linkage[-1] if opens else linkage.pop()):
            characters[brace.end() - 1] = " "
    return "".join(characters)


def _shorten_thread_indices(text: str, target: str) -> str:
    def name(found: re.Match[str]) -> str:
        if (target == "opencl") != bool(found[2]):
            return found[0]
        short = f"__thread_axis_{found[2] or 'xyz'.index(found[1])}"
        # After anything else, such as a function's name or `if`, the parentheses are needed.
        return short if text[found.start() - 1] in "([" else f"({short})"

    # The kernel may declare a `threadIdx` of its own, as one in Metal always does.
    return text if _REBOUND.search(text) else _THREAD_INDEX.sub(name, text)


def at_line(source: str, line: int) -> str:
    text = "".join(source.split("\n")[line - 1 : line]).strip()
    return f", on line {line}: {text[:120]}"


def _refuse_unknown(body: Any, callable_names: set[str], source: str) -> None:
    """Look at every branch, since the data at hand may not lead into all of them."""
    waiting, modelled = [body], set(_MODELLED.split())
    while waiting:
        node = waiting.pop()
        if (kind := type(node).__name__) not in modelled:
            what = f"`{kind.lower()}`"
        elif kind == "FuncCall" and getattr(node.name, "name", None) not in callable_names:
            what = f"the function `{getattr(node.name, 'name', '')}`"
        else:
            waiting += reversed(list(node))
            continue
        raise NotModelled(what + at_line(source, (node.coord or body.coord).line))
