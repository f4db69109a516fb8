"""Blanking out the host code of a CUDA file, which NVRTC cannot compile. Lines keep their numbers.

nvcc would give that code to the host's compiler. Nothing that is marked as device code is touched.
"""

import re
from collections.abc import Collection, Iterator

_COMMENT_OR_TEXT = re.compile(
    r'//(?:\\\n|[^\n])*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"'
    r"|(?<!\d)'(?:\\.|[^'\\\n])+'",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:\\\n|.)*")
_OPENS_SCOPE = re.compile(r"\s*(?:(?:inline\s+)?namespace\b[\w\s:]*|extern\s*)")
_MARKS = ("__global__", "__device__", "__constant__", "__shared__")
_LAUNCHES = re.compile(r"<<<|\bmain\s*\(")


def _spaces(found: re.Match[str]) -> str:
    return "\n".join(" " * len(line) for line in found[0].split("\n"))


def without_comments(source: str, keep_quoted: bool = False) -> str:
    """Comments and quoted text become spaces."""
    return _COMMENT_OR_TEXT.sub(
        lambda found: found[0] if keep_quoted and found[0][0] != "/" else _spaces(found), source
    )


def device_marks(sources: Collection[str]) -> re.Pattern[str]:
    """Matches CUDA's marks of device code, and the macros that these sources define with them."""
    macros = [m for text in sources for m in re.findall(r"#\s*define\s+(\w+)((?:\\\n|.)*)", text)]
    marks = set(_MARKS)
    while more := {name for name, body in macros if marks & set(re.findall(r"\w+", body))} - marks:
        marks |= more
    return re.compile(rf"\b(?:{'|'.join(sorted(marks))})\b")


def _declarations(code: str) -> Iterator[tuple[int, int]]:
    """Where each declaration starts and ends, at file scope and within namespaces."""
    start = depth = 0
    for found in re.finditer(r"[{}();]", code):
        token, at = found[0], found.start()
        if not depth and (
            token == "}" or (token == "{" and _OPENS_SCOPE.fullmatch(code, start, at))
        ):
            start = at + 1
        elif token in "{(":
            depth += 1
        elif token in "})":
            depth = max(0, depth - 1)
        if not depth and start <= at and token in ";}":
            head = code[start:at].partition("{")[0]
            is_function = "(" in head and not re.search(r"\b(?:struct|class|union)\s[^()>]*$", head)
            if token == ";" or (is_function and not re.match(r"\s*;", code[at + 1 : at + 80])):
                yield start, at + 1
                start = at + 1


def remove(source: str, marks: re.Pattern[str], lines: Collection[int] = ()) -> str:
    """Blank `main`, whatever launches a kernel, and the host declarations on these `lines`."""
    code, pieces, done = _DIRECTIVE.sub(_spaces, without_comments(source)), [], 0
    for start, end in _declarations(code):
        start = end - len(text := code[start:end].lstrip())
        first = code.count("\n", 0, start) + 1
        is_faulty = any(first <= line <= first + text.count("\n") for line in lines)
        # A launcher may hold device code too: a lambda, or a macro that also names a kernel.
        is_device_code = marks.search(text.partition("{")[0] if "<<<" in text else text)
        if (is_faulty or _LAUNCHES.search(text)) and not is_device_code:
            inner = without_comments(source[start:end])
            kept = {
                d.start(): source[start + d.start() : start + d.end()]
                for d in _DIRECTIVE.finditer(inner)
            }
            blank = re.sub(r"[^\n]", " ", inner)
            for at, directive in kept.items():
                blank = blank[:at] + directive + blank[at + len(directive) :]
            pieces += [source[done:start], blank]
            done = end
    return "".join([*pieces, source[done:]])
