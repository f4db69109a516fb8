"""Writing a file so that a reader sees the old content or the new, and never a part."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        # Text from a subprocess or a file name can hold lone surrogates, which UTF-8 cannot.
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
