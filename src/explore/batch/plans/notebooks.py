"""Notebook files, shipped or the user's own: finding one, reading it, and starting a new one."""

import base64
import contextlib
import hashlib
import json
import mimetypes
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar
from unicodedata import normalize
from urllib.parse import unquote

import nbformat
import pydantic

from explore import packages
from explore.batch.plans.parameters import Parameter, declared_parameters
from explore.errors import InputError, nearest, one_line
from explore.runs.store import find_title

MAX_BYTES = 200 * 2**20
MAX_IMAGE_BYTES = 10 * 2**20
_Model = TypeVar("_Model", bound=pydantic.BaseModel)
_ACCENT_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_IMAGE_REFERENCE = re.compile(
    r"""!\[[^\]\n]*\]\(\s*(?:<([^>\n]+)>|([^)\s]+))|<img\b[^<>]*?\bsrc\s*=\s*["']([^"']+)"""
)


class Part(pydantic.BaseModel, extra="forbid"):
    """Something that a notebook does only where it can. `explore doctor` lists these."""

    does: str  # as "run the OpenCL kernels"
    requires: list[str] = []
    extra: str | None = None
    device: str | None = None
    probe: str | None = None  # "module:function", which returns None or what is in the way


class Needs(pydantic.BaseModel, extra="forbid"):
    """The optional `explore` entry of a notebook's metadata."""

    requires: list[str] = []  # distributions without which it is skipped
    extra: str | None = None  # the extra of accel-explore that installs them
    devices: list[str] = []  # the kinds that it can run on, best first
    library: Literal["torch", "cupy", "jax"] = "torch"  # what drives an NVIDIA GPU for it
    parts: list[Part] = []
    inputs: list[str] = []  # patterns of files beside it that a cluster's worker needs
    small: dict[str, Any] = {}  # parameters at which the tests execute it


@dataclass(frozen=True)
class Notebook:
    path: Path
    shipped: bool
    sha256: str
    document: nbformat.NotebookNode  # without outputs
    needs: Needs
    parameters: dict[str, Parameter]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def title(self) -> str:
        return find_title(self.document)[1] or self.name

    @property
    def missing(self) -> str | None:
        return packages.missing(self.needs.requires, self.needs.extra)


def validated(model: type[_Model], data: Any, where: str) -> _Model:
    """A file's `data` as the model. An error names its first wrong field, after `where`."""
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{where}{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def shipped() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[2]
    in_wheel, in_checkout = package / "notebooks", package.parents[1] / "notebooks"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("[!.]*.ipynb"))}


def load(reference: str, folder: Path = Path()) -> Notebook:
    """The shipped notebook of this name, or the one at this path from `folder`."""
    ours = shipped()
    if reference in ours:
        return _read(ours[reference], is_shipped=True)
    try:
        path = folder / Path(reference).expanduser()
        # An accent can be spelled in two ways, and macOS and Linux prefer different ones.
        spellings = [str(path), *(normalize(form, str(path)) for form in _ACCENT_FORMS)]
        candidates = [Path(spelled + suffix) for spelled in spellings for suffix in ("", ".ipynb")]
        found = next(filter(Path.is_file, candidates), None)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{reference[:80]!r} is no usable path ({one_line(error, 80)}).") from None
    if found:
        return _read(found.absolute(), is_shipped=False)
    if (name := reference.lower()) in ours:
        return _read(ours[name], is_shipped=True)
    if path.is_dir():
        raise InputError(f"{reference} is a folder. Name its notebooks, as in {path}/*.ipynb")
    beside = [str(Path(reference).parent / other.name) for other in path.parent.glob("*.ipynb")]
    hint = nearest(reference, [*ours, *beside])
    where = "" if folder == Path() else f" in {folder}"
    raise InputError(
        f"There is no notebook {reference!r}{where}.{hint} Shipped: {', '.join(ours)}."
    )


def load_all(references: Sequence[str]) -> list[Notebook]:
    """These, or else every shipped one."""
    return [load(reference) for reference in references or shipped()]


def create(name: str) -> Path:
    """Write a notebook for a new topic. A bare name goes into `notebooks/`, if that is here."""
    given = Path(name.strip().removesuffix(".ipynb")).expanduser()
    if not re.fullmatch(r"\w[\w .-]{0,79}", given.name) or name.endswith("/"):
        raise InputError(
            f"{name[:100]!r} is no name for a topic. Use up to 80 letters, digits, spaces and "
            "_ . -, as in: explore new softmax_tiles"
        )
    path = given.with_name(f"{given.name}.ipynb")
    if "/" not in name:
        if given.name.lower() in shipped():
            raise InputError(f"There is a notebook {given.name.lower()} already.")
        path = "notebooks" / path if Path("notebooks").is_dir() else path
    template = Path(__file__).with_name("new_topic.ipynb").read_text(encoding="utf-8")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template.replace("new_topic", re.sub(r"[ .-]+", "_", given.name)))
    except FileExistsError:
        raise InputError(f"{path} exists already, and is left as it is.") from None
    return path


def _read(path: Path, is_shipped: bool) -> Notebook:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB. Clear its outputs and save it.")
    raw = path.read_bytes()
    document = _parse(raw, path)
    metadata = document.metadata
    for entry, key in (("kernelspec", "language"), ("language_info", "name")):
        if isinstance(metadata.get(entry), dict) and (language := metadata[entry].get(key)):
            if str(language).lower().startswith("python"):
                break
            raise InputError(f"{path} is a {language} notebook; explore runs Python notebooks.")
    needs = validated(Needs, metadata.get("explore") or {}, f"{path}: metadata explore.")

    # A notebook that was executed before starts again from its own defaults.
    stale = {"injected-parameters", "papermill-error-cell-tag"}
    document.cells = [c for c in document.cells if not stale & set(c.metadata.get("tags", []))]
    metadata.pop("widgets", None)
    for cell in document.cells:
        if cell.cell_type == "markdown":
            _attach_images(cell, path.parent)
    sources = [cell.source for cell in document.cells if is_parameters_cell(cell)]
    try:
        parameters = declared_parameters("\n".join(sources))
    except SyntaxError as error:
        where = f"line {error.lineno} of the parameters cell"
        raise InputError(f"{path}: {where} is not valid Python: {error.msg}") from None
    return Notebook(path, is_shipped, hashlib.sha256(raw).hexdigest(), document, needs, parameters)


def is_parameters_cell(cell: nbformat.NotebookNode) -> bool:
    return bool(cell.cell_type == "code" and "parameters" in cell.metadata.get("tags", []))


def _parse(raw: bytes, path: Path) -> nbformat.NotebookNode:
    try:
        data = json.loads(raw)  # finds the encoding, and passes over a byte-order mark
    except (ValueError, RecursionError) as error:
        if re.search(rb"^<{7} ", raw, re.MULTILINE):
            raise InputError(f"{path} has unresolved git conflict markers.") from None
        raise InputError(f"{path} is not a notebook: it is not valid JSON ({error}).") from None
    if not isinstance(data, dict) or "nbformat" not in data:
        raise InputError(f"{path} is JSON but not a notebook: it has no 'nbformat' field.")
    try:
        read = nbformat.convert(nbformat.reader.reads(json.dumps(data)), 4)
        # Rebuilt, since editors add fields and omit cell ids in ways that the schema forbids.
        document: nbformat.NotebookNode = nbformat.v4.new_notebook()
        document.metadata = nbformat.from_dict(dict(read.metadata))
        document.metadata.pop("orig_nbformat", None)
        document.cells = [_rebuild(cell) for cell in read.cells]
        with warnings.catch_warnings(action="ignore"):
            nbformat.validate(nbformat.v4.new_notebook(cells=document.cells))
    except Exception as error:
        raise InputError(f"{path} is not a valid notebook ({one_line(error)}).") from None
    return document


def _rebuild(cell: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """A valid cell with the same source and metadata, and no outputs."""
    build = getattr(nbformat.v4, f"new_{cell.cell_type}_cell")
    tags = list(dict.fromkeys(cell.metadata.get("tags") or []))
    new: nbformat.NotebookNode = build(cell.source, metadata={"tags": tags})
    # Each entry is tried alone, since some editors write values that the schema forbids.
    # `execution` holds the timings of an earlier run.
    for key in sorted(cell.metadata.keys() - {"tags", "execution"}):
        with contextlib.suppress(nbformat.ValidationError):
            build(metadata={key: cell.metadata[key]})
            new.metadata[key] = cell.metadata[key]
    if cell.cell_type == "markdown" and cell.get("attachments"):
        new.attachments = cell.attachments
    return new


def _attach_images(cell: nbformat.NotebookNode, folder: Path) -> None:
    """Copy the pictures that a cell links to into it, so that the stored run stands alone."""
    for match in _IMAGE_REFERENCE.finditer(cell.source):
        name = unquote(next(filter(None, match.groups())))
        kind = mimetypes.guess_type(name)[0] or ""
        try:
            image = folder / name
            if kind.startswith("image/") and image.stat().st_size <= MAX_IMAGE_BYTES:
                encoded = base64.b64encode(image.read_bytes()).decode()
                cell["attachments"] = {**cell.get("attachments", {}), name: {kind: encoded}}
        except (OSError, ValueError):
            continue  # a URL, or a file that is not there: the page shows its alt text
