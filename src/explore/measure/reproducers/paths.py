"""Keeping the folders of the user's machine out of a script."""

import os
import re
from pathlib import Path, PurePath
from typing import Any

_OF_EVERY_MACHINE = ("dev", "proc", "sys")
_IN_TEXT = re.compile(r"""(?:(?<![\w./~)\]}-])|(?<=-[IL]))/[^\s/"'`:,;()<>]+/[^\s"'`:,;()<>]*""")


def is_absolute(value: Any) -> bool:
    """A text counts if it starts in a folder that exists, so that "/v1/models" does not."""
    if not isinstance(value, str | PurePath) or not (text := str(value)).startswith("/"):
        return False
    top, slash, _ = text[1:].partition("/")
    if isinstance(value, str) and not (
        top and slash and text.isprintable() and os.access(f"/{top}", os.F_OK)
    ):
        return False
    return top not in _OF_EVERY_MACHINE


def is_in(value: Any) -> bool:
    """Whether this is an absolute path, or a text that holds one."""
    return is_absolute(value) or (isinstance(value, str) and shortened_in(value) != value)


def is_nearby(path: str) -> bool:
    return Path(path).is_relative_to(Path.cwd())


def shortened(path: str) -> str:
    """From the current folder if it is in there, and otherwise its last part alone."""
    short = str(Path(path).relative_to(Path.cwd())) if is_nearby(path) else Path(path).name
    return f"{short}/" if path.endswith("/") else short


def shortened_in(text: str) -> str:
    return _IN_TEXT.sub(
        lambda found: shortened(found[0]) if is_absolute(found[0]) else found[0], text
    )
