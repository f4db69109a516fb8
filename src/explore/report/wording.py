"""Tables, dates and statuses as the pages, the Markdown and the console all word them."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

STATUS_WORDS = {
    "skipped": "Skipped",
    "error": "Stopped by an error",
    "crash": "Crashed",
    "timeout": "Timed out",
    "interrupted": "Interrupted",
    "pending": "Never finished",
}
STANDING_WORDS = {
    "open": "Not marked as known",
    "changed": "Changed since it was marked as known",
    "expired": "Was known until",
    "known": "Known until",
}


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def day(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d}"


def when(moment: datetime) -> str:
    utc = moment.astimezone(UTC)
    return f"{utc:%A} {utc.day} {utc:%B %Y, %H:%M} UTC"


def printable(text: str) -> str:
    """Without the control characters by which a notebook's text could steer a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)
