"""The user's CUDA files as text. Only a compiler reads them as C++."""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from explore import files
from explore.cuda.findings import NotModelled
from explore.errors import InputError

_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]')
_DEFINE = re.compile(r"#\s*define\s+(\w+)((?:\\\n|.)*)")
_CONDITION = re.compile(r"(?m)^[ \t]*#[ \t]*(?:el)?if(?:n?def)?\b((?:\\\n|.)*)")
_COMMENT_OR_TEXT = re.compile(
    r'//(?:\\\n|[^\n])*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"'
    r"|(?<!\d)'(?:\\.|[^'\\\n])+'",
    re.DOTALL,
)
_MAX_EXPANSION, _MAX_NESTING = 10_000_000, 250


@dataclass(frozen=True)
class Sources:
    main: str  # the name of the file that is compiled
    text: str
    folders: tuple[Path, ...]  # where its headers are looked for
    headers: dict[Path, tuple[str, str]]  # the user's own, each with its name as included and text

    @property
    def whole(self) -> str:
        return "\n".join([self.text, *(text for _, text in self.headers.values())])

    def own_name(self, file: str) -> str | None:
        """The user's name for a file: "" for the main one, and None for a library's."""
        octal = re.sub(
            rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), os.fsencode(file)
        )
        file = os.fsdecode(octal)
        if os.path.normpath(file) in (self.main, str(Path(self.main).absolute())):
            return ""
        return self.headers.get(Path(file).resolve(), (None,))[0]

    def copy(self, root: Path, edited: dict[str, str]) -> "Sources":
        """With its headers copied under `root`, and new texts for some files, by `own_name`."""
        for path, (name, text) in self.headers.items():
            (copied := Path(f"{root}{path}")).parent.mkdir(parents=True, exist_ok=True)
            copied.write_text(from_file(str(path), edited.get(name, text)), "utf-8")
        folders = (*(Path(f"{root}{folder}") for folder in self.folders), *self.folders)
        return replace(self, text=edited.get("", self.text), folders=folders)


def from_file(name: str, text: str) -> str:
    """The text, such that a compiler takes it for the contents of this file."""
    return f"#line 1 {json.dumps(name, ensure_ascii=False)}\n{text}"


def read(source: str | os.PathLike[str]) -> tuple[str, Path | None]:
    """The text, and the path if it came from a file."""
    is_file_name = isinstance(source, str) and re.fullmatch(r"[^\n;{]+\.(?:cuh?|ptx|h)", source)
    path = Path(source).expanduser() if isinstance(source, os.PathLike) or is_file_name else None
    try:
        text = files.decode(path.read_bytes(), "replace") if path else source
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(text, str):
        raise TypeError(f"source is text or a Path, not {type(source).__name__}")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")), path


def gather(text: str, path: Path | None, include_dirs: Sequence[Path]) -> Sources:
    home = [path.parent] if path else []
    if not path and any(Path(name).is_file() for name in _INCLUDE.findall(text)):
        home = [Path()]
    folders = tuple(each.resolve() for each in [*home, *include_dirs])
    headers: dict[Path, tuple[str, str]] = {}
    unread = [(text, folders)]
    while unread:
        including, searched = unread.pop()
        for name in _INCLUDE.findall(including):
            for header in [(f / name).resolve() for f in searched if (f / name).is_file()]:
                if header not in headers:
                    headers[header] = name, read(header)[0]
                    unread.append((headers[header][1], (header.parent, *folders)))
    return Sources(path.name if path else "kernel.cu", text, folders, headers)


def without_comments(source: str, keep_quoted: bool = False) -> str:
    """Comments and quoted text become spaces."""

    def blank(found: re.Match[str]) -> str:
        return found[0] if keep_quoted and found[0][0] != "/" else re.sub(r"[^\n]", " ", found[0])

    return _COMMENT_OR_TEXT.sub(blank, source)


def macros_tested(text: str, given: Collection[str]) -> set[str]:
    """The macros that decide an #if, and that neither the text nor `given` defines."""
    code = without_comments(text)
    definitions = _DEFINE.findall(code)
    tested: set[str] = set()
    bodies = _CONDITION.findall(code)
    while new := set(re.findall(r"\b[A-Za-z_]\w*", " ".join(bodies))) - tested:
        tested |= new
        bodies = [body for name, body in definitions if name in new]
    return tested - {name for name, _ in definitions} - {"defined", "true", "false", *given}


def require_bounded(text: str) -> None:
    """Refuse what would hang a compiler or overflow its stack. NVRTC runs in this process."""
    sizes: dict[str, int] = {}
    for name, body in _DEFINE.findall(text):
        sizes[name] = len(body) + sum(sizes.get(word, 0) for word in re.findall(r"\w+", body))
        if sizes[name] > _MAX_EXPANSION:
            raise NotModelled(
                f"The macro {name} would expand to over {_MAX_EXPANSION:,} characters."
            )
    if re.search(rf"(?:[-+!~*&(\[{{]\s*){{{_MAX_NESTING}}}", without_comments(text)):
        raise NotModelled(f"The source has nesting that is over {_MAX_NESTING} deep.")
