"""The files that a piece of code may open or import, as far as its text shows."""

import ast
import contextlib
import json
import shlex
import warnings
from pathlib import Path

_MAX_SOURCE_BYTES = 20 * 2**20


def in_source(source: str) -> tuple[list[str], list[str]]:
    """Paths, with * for what is computed; and the top-level modules that it imports."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(TransformerManager().transform_cell(source))
    except (SyntaxError, ValueError, RecursionError):
        return [], []
    paths, modules = [], []
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                modules += [alias.name for alias in aliases]
            case ast.ImportFrom(str() as module, _, 0):
                modules.append(module)
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), call), arguments):
                texts = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
                for text in texts:  # the words of a magic or of a shell command
                    with contextlib.suppress(ValueError):
                        paths += shlex.split(text)
                if call == "run_cell_magic" and texts:
                    inner = in_source(texts[-1])
                    paths, modules = paths + inner[0], modules + inner[1]
            case ast.expr():
                with contextlib.suppress(RecursionError):
                    paths.append(_pattern(node))
    return paths, [module.partition(".")[0] for module in modules]


def _pattern(node: ast.expr) -> str:
    match node:
        case ast.Constant(str() as text):
            return text
        case ast.JoinedStr(parts):
            return _joined("", parts)
        case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
            return _joined("/" if isinstance(operator, ast.Div) else "", [left, right])
        case ast.Call(ast.Name("Path") | ast.Attribute(attr="Path" | "join"), parts):
            return _joined("/", parts) or "."
        case ast.Call(ast.Attribute(folder, "glob" | "rglob" as how), [pattern]):
            start = _pattern(folder).replace("*", ".")
            return f"{start}/{'**/' * (how == 'rglob')}{_pattern(pattern)}"
    return "*"


def _joined(separator: str, parts: list[ast.expr]) -> str:
    text = ""
    for index, piece in enumerate(map(_pattern, parts)):
        text += separator * bool(index)
        text += piece.lstrip("*") if text.endswith("*") else piece
    return text


def code_of(path: Path) -> list[str]:
    """The sources in a module, a package or a notebook; none for any other file."""
    files = path.rglob("*.py") if (path / "__init__.py").is_file() else [path]
    sources: list[str] = []
    for file in files:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if file.suffix in (".py", ".ipynb") and file.stat().st_size <= _MAX_SOURCE_BYTES:
                text = file.read_text(encoding="utf-8-sig", errors="replace")
                cells = json.loads(text)["cells"] if file.suffix == ".ipynb" else []
                code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
                sources += code if cells else [text]
    return sources
