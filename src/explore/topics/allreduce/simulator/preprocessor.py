"""The C preprocessor, without `#` and `##`. Every line keeps its number."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pycparser import c_ast, c_parser

from explore.topics.allreduce.findings import NotModelled
from explore.topics.allreduce.simulator.values import LONG, Number, binary, literal, unary

MAX_CHARACTERS = 200_000  # before and after macros are expanded
_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#[ \t]*(\w*)((?:\\\n|[^\n])*)")
_WORD = re.compile(r"\.?\d(?:[eEpP][+-]|[\w.])*|[A-Za-z_]\w*")  # numbers too, to step over them
_DEFINITION = re.compile(r"([A-Za-z_]\w*)(?:\(([^)]*)\))?(.*)", re.DOTALL)
_OPENING = re.compile(r"\s*\(")


class Macro(NamedTuple):
    body: str
    parameters: tuple[str, ...] | None = None


def definition(text: str) -> tuple[str, Macro]:
    """What follows `#define`, as a name and its macro."""
    if not (parts := _DEFINITION.fullmatch(text)):
        raise NotModelled("a #define with no name")
    name, listed, body = parts.groups()
    parameters = None if listed is None else tuple(re.findall(r"\w+|\.\.\.", listed))
    return name, Macro(body.strip(), parameters)


def preprocess(source: str, predefined: Mapping[str, Macro]) -> str:
    if len(source) > MAX_CHARACTERS:
        raise NotModelled(f"a source of over {MAX_CHARACTERS:,} characters")
    text = _COMMENT.sub(_blank_comment, source)
    macros, pieces, at, length = dict(predefined), [], 0, 0
    branches: list[str] = []  # for each open #if: "taking", "waiting" for its branch, or "done"
    try:
        for directive in [*_DIRECTIVE.finditer(text), None]:
            live = all(branch == "taking" for branch in branches)
            code = text[at : directive.start() if directive else None]
            pieces.append(_expand(code, macros) if live else _line_breaks(code))
            if directive:
                at = directive.start()
                _obey(directive[1], directive[2].replace("\\\n", " ").strip(), macros, branches)
                pieces.append(_line_breaks(directive[0]))
                at = directive.end()
            length += sum(map(len, pieces[-2:] if directive else pieces[-1:]))
            _within_limit(length)
    except NotModelled as error:
        raise NotModelled(f"{error}, from line {text.count(chr(10), 0, at) + 1}") from None
    if branches:
        raise NotModelled("an #if with no #endif")
    return "".join(pieces)


def _blank_comment(found: re.Match[str]) -> str:
    return found[0] if found[0].startswith('"') else " " + _line_breaks(found[0])


def _line_breaks(text: str) -> str:
    return "\n" * text.count("\n")


def _within_limit(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise NotModelled(f"macros that expand to over {MAX_CHARACTERS:,} characters")


def _obey(name: str, rest: str, macros: dict[str, Macro], branches: list[str]) -> None:
    live = all(branch == "taking" for branch in branches)
    if name in ("if", "ifdef", "ifndef"):
        test = {"if": rest, "ifdef": f"defined({rest})", "ifndef": f"!defined({rest})"}[name]
        branches.append("done" if not live else "taking" if _holds(test, macros) else "waiting")
    elif name in ("elif", "else", "endif"):
        if not branches:
            raise NotModelled(f"an #{name} with no #if")
        state = branches.pop()
        if name != "endif" and state == "waiting":
            branches.append("taking" if name == "else" or _holds(rest, macros) else "waiting")
        elif name != "endif":
            branches.append("done")
    elif not live or name == "pragma" or (name == "include" and rest.startswith("<")):
        pass  # whatever a system header declares is refused where it is used
    elif name == "define":
        macros.update([definition(rest)])
    elif name == "undef":
        macros.pop(rest, None)
    else:
        raise NotModelled(f"`#{name} {rest}`")


def _expand(text: str, macros: Mapping[str, Macro], inside: frozenset[str] = frozenset()) -> str:
    pieces, at, length = [], 0, 0
    for word in _WORD.finditer(text):
        name, end = word[0], word.end()
        if name not in macros or name in inside or word.start() < at:
            continue
        body, parameters = macros[name]
        if parameters is not None:
            if not (opening := _OPENING.match(text, end)):
                continue
            arguments, end = _arguments(text, opening.end())
            if body:
                body = _substitute(
                    name, macros[name], [_expand(a, macros, inside) for a in arguments]
                )
        if "#" in body:
            raise NotModelled(f"`#` or `##` in the macro {name}")
        body = _expand(body, macros, inside | {name})
        pieces += [text[at : word.start()], f" {body} ", _line_breaks(text[word.start() : end])]
        at, length = end, length + len(body) + 2
        _within_limit(length)
    return "".join(pieces) + text[at:]


def _arguments(text: str, start: int) -> tuple[list[str], int]:
    """A macro's arguments, and where its call ends."""
    arguments, depth = [], 0
    for at in range(start, len(text)):
        if depth == 0 and text[at] in ",)":
            arguments.append(text[start:at].replace("\n", " "))
            start = at + 1
            if text[at] == ")":
                return arguments, start
        depth += (text[at] == "(") - (text[at] == ")")
    raise NotModelled("a macro call that is never closed")


def _substitute(name: str, macro: Macro, arguments: list[str]) -> str:
    parameters = macro.parameters or ()
    if "..." in parameters or len(arguments) != max(1, len(parameters)):
        raise NotModelled(f"the macro {name} with {len(arguments)} arguments")
    given = {key: f" {value} " for key, value in zip(parameters, arguments, strict=False)}
    return _WORD.sub(lambda word: given.get(word[0], word[0]), macro.body)


def _holds(test: str, macros: Mapping[str, Macro]) -> bool:
    asking = r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))"
    test = _expand(re.sub(asking, lambda m: str(int((m[1] or m[2]) in macros)), test), macros)
    return _is_true(_WORD.sub(lambda word: "0" if word[0].isidentifier() else word[0], test))


@functools.lru_cache(maxsize=256)
def _is_true(test: str) -> bool:
    def value(node: Any) -> Number:
        match node:
            case c_ast.Constant():
                number = Number(np.array([literal(node.value)]))
                return number if "u" in node.value.lower() else number.to(LONG)
            case c_ast.UnaryOp(op="!" | "-" | "+" | "~"):
                return unary(node.op, value(node.expr))
            case c_ast.BinaryOp():
                return binary(node.op, value(node.left), value(node.right))
        raise NotModelled(f"the condition `#if {test}`")

    try:
        tree = c_parser.CParser().parse(f"int test = ({test});").ext[0].init
    except c_parser.ParseError:
        tree = None
    return bool(value(tree).data[0])
