"""The PTX parser. Operands stay as text until their instruction first runs."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from explore.cuda.findings import NotModelled
from explore.errors import InputError

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
      (?P<label>[\w$%]+)\s*:(?!:)
    | (?P<instruction>
        (?:@\s*(?P<guard>!?\s*[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);)
    | (?P<location>\.loc\s[^\n]*)
    | (?P<brace>[{}])
    | (?P<ignored>\.(?:version|target|address_size|file)\s[^\n]*|\.section\s[^{]*\{[^}]*\}|;)
    | (?P<function>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*[{;])
    | (?P<declaration>\.[^;]*;)
    | (?P<unreadable>\S)
    )""",
    re.VERBOSE,
)
_FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL
)
_DECLARATION = re.compile(r"((?:\s*\.[\w:]+(?:\([^)]*\))?(?:\s+\d+\b)?)+)([^=]*)(?:=(.*))?", re.S)
_NAME = re.compile(r"\s*([\w$%]+)\s*(<\s*\d+\s*>)?((?:\s*\[\s*\d*\s*\])*)\s*")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_SPACES = ("reg", "param", "shared", "local", "global", "const")


class Place(NamedTuple):
    file: str  # "" for the kernel's own
    line: int

    def __str__(self) -> str:
        return f"line {self.line} of {self.file}" if self.file else f"line {self.line}"


@dataclass(eq=False)
class Register:
    name: str
    size: int  # in bytes; a predicate has one
    type: str = ""


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int  # in bytes; zero for dynamic shared memory
    is_array: bool
    initializer: str | None = None
    alignment: int = 16


@dataclass(eq=False)
class Label:
    index: int  # of the next instruction in its function
    targets: tuple[str, ...] = ()  # the labels of a jump table


Symbol = Register | Variable | Label


@dataclass(eq=False)
class Scope:
    """The names declared between a pair of braces."""

    parent: "Scope | None" = None
    symbols: dict[str, Symbol] = field(default_factory=dict)
    families: dict[str, int] = field(default_factory=dict)  # %r<9> declares %r0 to %r8

    def find(self, name: str) -> Symbol | None:
        if name not in self.symbols and (size := self.families.get(name.rstrip("0123456789"))):
            self.symbols[name] = Register(name, size)
        return self.symbols.get(name) or (self.parent.find(name) if self.parent else None)


class Instruction(NamedTuple):
    opcode: str
    operands: str
    guard: str | None
    scope: Scope
    places: tuple[Place, ...]  # its source line, then each call that it was inlined through


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    parameters: list[Register | Variable]
    results: list[Register | Variable]
    directives: dict[str, tuple[int, ...]]  # such as maxntid
    body: list[Instruction] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)


def source_files(text: str) -> dict[int, str]:
    """The files that the line information refers to, by number."""
    return {int(n): name for n, name in re.findall(r'\.file\s+(\d+)\s+"([^"\n]*)"', text)}


def parameter_count(text: str, entry: str) -> int:
    head = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)", text)
    return head[1].count(".param") if head else 0


def parse(text: str, own_files: dict[int, str] | None = None) -> Module:
    """Read a module. Places are lines of `own_files`, or without those, lines of the PTX itself."""
    text = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    module, scope = Module(), Scope()
    function: Function | None = None
    places: tuple[Place, ...] = ()
    inlined: dict[tuple[int, ...], tuple[Place, ...]] = {}
    line, counted = 1, 0
    for found in _STATEMENT.finditer(text.rstrip()):
        kind = str(found.lastgroup)
        statement = found[kind]
        try:
            if kind == "instruction" and function:
                if own_files is None:
                    line += text.count("\n", counted, found.start(kind))
                    places, counted = (Place("", line),), found.start(kind)
                opcode, operands, guard = found.group("opcode", "operands", "guard")
                function.body.append(Instruction(opcode, operands, guard, scope, places))
            elif kind == "location":
                places = _places(statement, own_files or {}, inlined) or places
            elif kind == "label" and function:
                scope.symbols[statement] = Label(len(function.body))
            elif kind == "declaration" and statement.startswith(".branchtargets"):
                targets = re.findall(r"[\w$%]+", statement)[1:]
                scope.symbols[list(scope.symbols)[-1]] = Label(0, tuple(targets))
            elif kind == "declaration":
                declared = _declare(statement[:-1], scope)
                (function or module).variables += [v for v in declared if isinstance(v, Variable)]
            elif kind == "function" and not function:
                if statement.endswith("{"):
                    scope, places = Scope(scope), ()
                    function = _function(statement, scope)
                    module.functions[function.name] = function
            elif statement == "{" and function:
                scope = Scope(scope)
            elif statement == "}" and scope.parent:
                scope = scope.parent
                function = function if scope.parent else None
            elif kind != "ignored":
                raise ValueError(statement)
        except (ValueError, IndexError):
            start = found.start(kind)
            number, excerpt = text.count("\n", 0, start) + 1, text[start:].partition("\n")[0]
            raise InputError(f"Line {number} of the PTX cannot be read: {excerpt[:80]}") from None
    if function:
        raise InputError(f"The PTX ends inside {function.name}: a closing brace is missing.")
    return module


def _places(
    directive: str, own_files: dict[int, str], inlined: dict[tuple[int, ...], tuple[Place, ...]]
) -> tuple[Place, ...]:
    here, _, rest = directive.partition(",")
    file, line, _ = position = tuple(map(int, here.split()[1:]))
    places: tuple[Place, ...] = ()
    if line and file in own_files:
        places = (Place(own_files[file], line),)
    if call := rest.partition("inlined_at")[2]:
        outer = tuple(map(int, call.split()))
        places += inlined[outer] if outer in inlined else _places(f".loc {call}", own_files, {})
    inlined[position] = places
    return places


def _function(header: str, scope: Scope) -> Function:
    if not (found := _FUNCTION.search(header)):
        raise ValueError(header)
    results, parameters = (
        [symbol for part in (text or "").split(",") for symbol in _declare(part, scope)]
        for text in (found[2], found[4])
    )
    directives = {
        name: tuple(map(int, re.findall(r"\d+", numbers)))
        for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", found[5])
    }
    return Function(found[3], found[1] == "entry", parameters, results, directives)


def _declare(text: str, scope: Scope) -> list[Register | Variable]:
    """Add the names of one declaration to the scope. Other directives declare nothing."""
    if not (found := _DECLARATION.match(text)):
        if text.strip():
            raise ValueError(text)
        return []
    words = re.findall(r"\.(\w+)", found[1])
    space = next((word for word in words if word in _SPACES), None)
    type_ = next((w for w in words if re.fullmatch(r"pred|(?:[bsuf]|bf)\d+(?:x2)?", w)), None)
    if not space or not type_:
        return []
    size = size_of(type_) * math.prod(int(w[1]) for w in words if w in ("v2", "v4"))
    declared: list[Register | Variable] = []
    for part in found[2].split(","):
        if not (named := _NAME.fullmatch(part)):
            raise ValueError(text)
        name, family, axes = named.groups()
        if family:
            scope.families[name] = size
            continue
        if space in ("reg", "param") and not axes:
            declared.append(Register(name, size, type_))
        else:
            count = math.prod(int(n.strip() or 0) for n in re.findall(r"\[([^\]]*)\]", axes))
            count = count or (found[3].count(",") + 1 if found[3] else 0)
            stated = re.search(r"\.align\s+(\d+)", found[1])
            details = bool(axes), found[3], int(stated[1]) if stated else size
            declared.append(Variable(name, space, type_, size * count, *details))
        scope.symbols[name] = declared[-1]
    return declared


def size_of(type_: str) -> int:
    """The bytes in a PTX type such as u32, bf16x2 or pred."""
    bits = re.search(r"\d+", type_)
    return max(1, int(bits[0]) // 8) * (2 if type_.endswith("x2") else 1) if bits else 1


def split_operands(text: str) -> list[str]:
    """An instruction's operands, without white space. A bracketed group is one operand."""
    return _OPERAND.findall("".join(text.split()))


def elements(operand: str) -> list[str]:
    """The parts of {a,b}, (a,b) or a|b. A plain operand is its own only part."""
    return [part for part in operand.strip("{}()").replace("|", ",").split(",") if part]


def split_address(operand: str) -> tuple[str, int]:
    """[base+offset] as its base, which may be a name or a number, and its offset."""
    if not (found := re.fullmatch(r"\[?([\w$%]+)(?:\+?(-?\w+))?\]?", operand)):
        raise NotModelled(f"the operand {operand}")
    return found[1], integer(found[2] or "0")


def integer(text: str) -> int:
    digits = text.rstrip("uU")
    try:
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    except ValueError:
        raise NotModelled(f"the operand {text}") from None
