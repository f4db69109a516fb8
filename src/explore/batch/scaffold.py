"""`explore new NAME`: a working notebook to start a topic from."""

import json
import re
from importlib.resources import files
from pathlib import Path

from explore.batch.plans import notebooks
from explore.errors import InputError

_PLACEHOLDER = "new_topic"


def create(name: str) -> Path:
    """A bare name goes into `notebooks/` if there is such a folder here. Nothing is overwritten."""
    given = Path(name.strip().removesuffix(".ipynb")).expanduser()
    if not re.fullmatch(r"\w[\w .-]{0,79}", given.name) or name.endswith("/"):
        raise InputError(
            f"{name[:100]!r} is no name for a topic. Use up to 80 letters, digits, spaces and "
            "_ . -, as in: explore new softmax_tiles"
        )
    path = given.with_name(f"{given.name}.ipynb")
    if "/" not in name:
        if given.name.lower() in notebooks.shipped():
            raise InputError(f"There is a notebook {given.name.lower()} already.")
        path = "notebooks" / path if Path("notebooks").is_dir() else path
    template = files("explore.batch").joinpath(f"{_PLACEHOLDER}.ipynb").read_text(encoding="utf-8")
    document = json.loads(template.replace(_PLACEHOLDER, re.sub(r"[ .-]+", "_", given.name)))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=1, ensure_ascii=False) + "\n")
    except FileExistsError:
        raise InputError(f"{path} exists already, and is left as it is.") from None
    return path
