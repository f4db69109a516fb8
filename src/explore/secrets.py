"""Recognizing the values of environment variables in text, so that they are never written out.

Nothing marks a string as taken from the environment, so it is recognized by its value. A short
value such as "1" or "cpu" turns up by chance, and counts only if its name suggests a secret.
"""

import os
import re

SHORTEST_VALUE = 8
_SHORTEST_SECRET = 4
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASS|PASSWD|PASSWORD|PIN)$", re.IGNORECASE)
_AT_IMPORT = dict(os.environ)  # a careful program removes a secret once it has read it


def split(text: str) -> list[str]:
    """`text` cut at each environment value: text, a variable's name, text, and so on."""
    names = {
        value: name
        for name, value in [*_AT_IMPORT.items(), *os.environ.items()]
        if value in text and _is_secret(name, value)
    }
    if not names:
        return [text]
    longest_first = sorted(names, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
    parts[1::2] = [names[value] for value in parts[1::2]]
    return parts


def masked(text: str) -> str:
    """`text` with `${NAME}` in place of each environment value."""
    return "".join(f"${{{part}}}" if i % 2 else part for i, part in enumerate(split(text)))


def expression(value: str | bytes, lookup: str) -> str | None:
    """Python that rebuilds `value` from the environment, or None if it holds nothing from there.

    `lookup` is the source that reads one variable, with `{!r}` in place of its name.
    """
    is_bytes = isinstance(value, bytes)
    parts = split(os.fsdecode(value))
    if len(parts) == 1:
        return None
    terms = [lookup.format(part) if i % 2 else repr(part) for i, part in enumerate(parts) if part]
    joined = " + ".join(terms)
    if is_bytes:
        return f"({joined}).encode(errors='surrogateescape')"
    return joined if len(terms) == 1 else f"({joined})"


def is_copy_of_environment(items: list[tuple[object, object]]) -> bool:
    """Whether these pairs of name and value include most of the environment."""
    return 2 * sum(is_variable(*item) for item in items) > len(os.environ)


def is_variable(name: object, value: object) -> bool:
    if not (isinstance(name, str) and isinstance(value, str) and name.isprintable()):
        return False
    return value in (os.environ.get(name), _AT_IMPORT.get(name))


def _is_secret(name: str, value: str) -> bool:
    shortest = _SHORTEST_SECRET if _SECRET_NAME.search(name) else SHORTEST_VALUE
    # HOME, PWD and their like begin most paths, and would tie a script to one working folder.
    is_path = value.startswith(os.sep) and os.access(value, os.F_OK)
    return len(value) >= shortest and not is_path
