"""Reading YAML with line numbers. Every scalar stays text, until a parameter gives it a type."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from explore.errors import InputError, nearest
from explore.files import decode

MAX_BYTES = 256 * 2**10
MAX_VALUES = 50_000  # once aliases are expanded
MAX_DEPTH = 20
_LOOKALIKES = {"\t": "a tab", "\xa0": "a no-break space"}


@dataclass(frozen=True)
class Node:
    place: str  # the file and the line
    value: "str | list[Node] | dict[str, Node]"
    quoted: bool = False

    def fail(self, problem: object) -> NoReturn:
        raise InputError(f"{self.place}: {problem}") from None

    @property
    def is_empty(self) -> bool:
        return not self.quoted and self.value in ("", "~")

    def text(self, what: str) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            self.fail(f"{what} needs one value.")
        return self.value.strip()

    def items(self) -> "list[Node]":
        """A list's items. Anything else is a list of one."""
        return self.value if isinstance(self.value, list) else [] if self.is_empty else [self]

    def mapping(self, what: str) -> "dict[str, Node]":
        if self.is_empty:
            return {}
        if not isinstance(self.value, dict):
            self.fail(f"{what} needs lines of the form 'name: value', with the space.")
        return self.value

    def fields(self, what: str, known: Collection[str]) -> "dict[str, Node]":
        """A mapping whose keys are among `known`, in any letter case."""
        found: dict[str, Node] = {}
        for written, node in self.mapping(what).items():
            key = written if written in known else _in_other_case(written, known)
            if key is None:
                listed = ", ".join(known) or "none"
                node.fail(f"{what} has no {written!r}.{nearest(written, known)} It has: {listed}.")
            if key in found:
                node.fail(f"{key!r} is given twice.")
            found[key] = node
        return found

    def flow(self) -> str:
        """The value on one line, as it would be typed after `-p NAME=`."""
        return self.value if isinstance(self.value, str) else self._nested()

    def _nested(self) -> str:
        if isinstance(self.value, list):
            return f"[{', '.join(item._nested() for item in self.value)}]"
        if isinstance(self.value, dict):
            pairs = (f"{_scalar(key)}: {item._nested()}" for key, item in self.value.items())
            return f"{{{', '.join(pairs)}}}"
        return "null" if self.is_empty else _scalar(self.value, self.quoted)


def _scalar(text: str, quoted: bool = False) -> str:
    is_bare = not quoted and re.fullmatch(r"[-+]?[\w.][\w.+-]*", text)
    return text if is_bare else json.dumps(text, ensure_ascii=False)


def _in_other_case(written: str, known: Collection[str]) -> str | None:
    matches = [key for key in known if key.casefold() == written.casefold()]
    return matches[0] if len(matches) == 1 else None


def read(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 10} KiB.")
    text = _tidy_text(raw, path)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):  # before anything recurses
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"{path} is nested more than {MAX_DEPTH} levels deep.")
        documents = [doc for doc in yaml.compose_all(text, yaml.BaseLoader) if doc.value != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        opened = error.context_mark.line if error.context_mark else line
        where = f" ({error.context} from line {opened + 1})" if opened != line else ""
        raise InputError(f"{path}, line {line + 1}: {error.problem}{where}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: there is a control character.") from None
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise InputError(f"{path}, line {line}: a second document starts; remove the '---'.")
    return _Converter(path).convert(documents[0]) if documents else Node(f"{path}, line 1", "")


def _tidy_text(raw: bytes, path: Path) -> str:
    try:
        text = decode(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    if found := re.search(r"(?m)^[ -]*([\t\xa0])[^\S\n]*[^\s#]", text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{path}, line {line}: indented with {_LOOKALIKES[found[1]]}; use spaces.")
    # Around a value, YAML refuses a tab and would keep a no-break space.
    return re.sub(r"(?m)(?<=:)[\t\xa0]+|[\t\xa0][ \t\xa0]*(?=#|$)", " ", text)


class _Converter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0

    def convert(self, node: Any, depth: int = 0, line: int | None = None) -> Node:
        place = f"{self._path}, line {(node.start_mark.line if line is None else line) + 1}"
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{place}: past the limit of {MAX_VALUES:,} values, with aliases.")
        if isinstance(node, yaml.SequenceNode):
            return Node(place, [self.convert(item, depth + 1) for item in node.value])
        if isinstance(node, yaml.ScalarNode):
            if not node.style and re.fullmatch(r"[\u201c\u2018].*[\u201d\u2019]", node.value):
                raise InputError(f"{place}: curly quotes would be part of the value; use \" or '.")
            return Node(place, node.value, bool(node.style))
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            name = self.convert(key, depth + 1).text("A key")
            item = self.convert(value, depth + 1, key.start_mark.line)
            if name == "<<":
                for source in item.items():
                    merged = source.mapping("<<") | merged
            elif name in own:
                item.fail(f"{name!r} is given twice; the first is at {own[name].place}.")
            else:
                own[name] = item
        return Node(place, merged | own)
