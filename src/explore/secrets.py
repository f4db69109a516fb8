"""Knowing a secret by its name or by its form, and taking it out of text.

By its name: the value of a variable, a parameter, a key or a column that is called a token or the
like. By its form: a well-known kind of token, a private key, a cookie, or a URL's password.
An ordinary word is never searched for. Where it stands as a password, it is masked only there.
"""

import base64
import functools
import html
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
_PASSWORD = r"pass(?:word|wd|phrase)"
_ONLY_A_PASSWORD = re.compile(rf"(?i){_PASSWORD}$")
_SURE_NAME = re.compile(
    rf"(?i:{_PASSWORD}|secret|credential|(?:api|access|private|secret)[_-]?key"
    r"|(?:api|access|auth|bearer|hf|hub|lab|refresh|session)[_-]?token)s?$|TOKEN$"
)
# A "token" may be a language model's, a "key" a dict's, and a "pass" a compiler's.
_MAYBE = rf"{_PASSWORD}|secret|credential|token|key|webhook"
_MAYBE_NAME = re.compile(
    rf"(?i)(?:{_MAYBE}|(?<![a-z])(?:pass|pin|pat|pwd|auth))(?<!cache_key)(?<!data-key)s?(?![a-z])"
)
_ORDINARY = re.compile(
    r"[^\W\d_][a-z]{0,14}|[A-Z]{1,15}"  # a word
    r"|(?:b?float|u?int|complex|fp|bf)\d+\w{0,10}"  # a dtype
    r"|[-+]?\d[\d.]*e[-+]\d{1,3}"  # a number such as an error, whose digits do look generated
    r"|<[^<>]*>|\[\w+\]|\$\{\w+\}|.{0,5}"  # a tokenizer's special token, a mask, a short value
)
# In each, the group is the secret. Each begins with a literal, which makes the search quick.
_FORMS = [
    *(
        re.compile(rf"({start}(?<![A-Za-z0-9+]{start}){rest})")
        for start, rest in [
            ("hf_", r"(?=[A-Za-z]{34}|(?:[A-Za-z]*\d){3})[A-Za-z0-9]{20,}"),
            ("gh", r"[pousr]_[A-Za-z0-9]{30,}"),
            ("github_pat_", r"\w{30,}"),
            ("glpat-", r"[\w-]{20,}"),
            ("sk-", r"(?=[\w-]*\d)[\w-]{20,}"),
            ("xox", r"[a-z]-[\w-]{10,}"),
            ("A[KS]IA", r"[A-Z0-9]{16}\b"),
            ("AIza", r"[\w-]{35}"),
            ("pypi-", r"[\w-]{50,}"),
            ("eyJ", r"[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}"),
        ]
    ),
    re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----((?:[\w\s+/=:,\\]|-(?!-))+)"),
    re.compile(r"Bearer ((?=[\w.~+/-]*\d)[\w.~+/-]{12,}=*)"),
    re.compile(r"""[Cc]ookie["']?: *["']?([\w.-]+=(?=[^\n"'<>\\]*\d)[^\n"'<>\\]{8,})"""),
    re.compile(r"""uthorization\W{1,4}Basic ([A-Za-z0-9+/]{8,}=*)"""),
    re.compile(
        r"""://[^\s/:@"'<>]*:(?!\d+/)((?:[^\s@"'<>]*/)?[^\s/"<>]+)@"""
    ),  # up to the last @, as pip reads it
    re.compile(r"""://((?=[\w-]*\d)[\w-]{20,})@"""),
    re.compile(r"""[?&](?:amp;)?[\w-]{0,20}(?:[Ss]ig|[Ss]ignature)=([^\s&#"'<>\\]{12,})"""),
]
# A name and then its value: in code, in JSON, on a command line, in a log or in a URL's query.
_NAMED = re.compile(
    rf"""(?i)(?P<name>(?:{_MAYBE})\w{{0,20}})(?:"""
    r"""(?:["']?\]?(?:: [\w\[\]| ]{1,20}(?==))? *[=:] *|(?P<apart> |["'], (?=["'])))"""
    r"""(?:(["'])(?P<quoted>(?![\s,)+%.])[^"'\n\\]+)\3"""
    r"""|(?P<bare>[^\s"'`\\,;&()\[\]{}<>]*[\w!#$%=+/@-])(?![\w(\[])))"""
)
_START_OF_A_NAME = re.compile(r"(?P<option>-p '?|--|[?&;])?(?P<start>[\w-]*)$")
_CELL = re.compile(r"[^\s|│┃┆]+(?: [^\s|│┃┆]+)*")  # of a printed table, between gaps or bars
_HEADING = re.compile(rf"(?i)(?=.*(?:{_MAYBE}))[a-z][\w-]*(?: \w+)?")
_WORD = re.compile(r"[A-Z]?[a-z]{1,14}|[A-Z]{1,14}(?![a-z])|\d{1,5}(?:x\d{1,5})*")  # 8x128 too
_COLORS = re.compile(r"\x1b\[[\d;]*m")  # in a traceback they part a name from its value
_SHORTEST_PART = 12  # a message or a table may show only the start of a secret
_KEPT_AT_EACH_END = 100_000  # characters
_AT_IMPORT = dict(os.environ)  # a careful program removes a secret once it has read it


def in_environment() -> set[tuple[str, str]]:
    """The environment variables that are secrets by their names, or that hold one by its form."""
    return {pair for pair in (*_AT_IMPORT.items(), *os.environ.items()) if _holds_a_secret(*pair)}


@functools.cache
def _holds_a_secret(name: str, value: str) -> bool:
    return _is_secret(name, value) or any(_places(value))


def _is_secret(name: str, value: str) -> bool:
    """The less sure the name, the more the value has to look like one."""
    if not _MAYBE_NAME.search(name) or _ORDINARY.fullmatch(value) or _is_path(value):
        return False
    if re.search(r"(?i)(?:pass|pwd)$", name) and re.search(r"[!#$%&@]", value):
        return True  # no compiler's pass is called so
    if not _SURE_NAME.search(name):
        return len(value) >= 12 and " " not in value and _is_generated(value)
    is_number_or_prose = re.fullmatch(r"[\d.,_]{0,15}|[^\W\d]+(?: [^\W\d]+)+", value)
    return bool(_ONLY_A_PASSWORD.search(name)) or not is_number_or_prose


def _is_generated(value: str) -> bool:
    """Unlike an identifier, a version or a phrase, a part of it does not fall into words."""
    return any(
        len(part) < len(_WORD.findall(part)) * (3 if len(part) < 16 else 4)
        or re.search(r"\d{8}|[a-z]{20}|[\da-f]{12}", part)
        for part in re.findall(r"(?=\d*[A-Za-z])[A-Za-z0-9]{9,}", value)
    )


def _is_path(value: str) -> bool:
    """Such as that of a file of credentials. A key in base64 may begin with a slash too."""
    return value.startswith("/") and os.access(value.rpartition("/")[0], os.F_OK)


def _places(text: str) -> Iterator[tuple[int, int]]:
    """Where secrets stand in `text`, as their form or the name before them shows."""
    for form in _FORMS:
        yield from (found.span(1) for found in form.finditer(text))
    for found in _NAMED.finditer(text):
        before = _START_OF_A_NAME.search(text, max(0, found.start() - 40), found.start())
        assert before, "it also matches nothing"
        name, value = before["start"] + found["name"], found["quoted"] or found["bare"]
        is_password = _ONLY_A_PASSWORD.search(name)
        if found["apart"] and not (before["option"] == "--" or name.isupper()):
            continue  # two words of a sentence, or two items of a list
        if found["quoted"] or before["option"]:
            is_secret = is_password or _is_secret(name, value)
        elif is_password:  # without quotes, it may be a variable in code
            is_secret = re.search(r"[!#$%@]|^[^_.]*\d[^_.]*$", value) or _is_generated(value)
        else:
            is_secret = _is_generated(value) and _is_secret(name, value)
        if is_secret:
            yield found.span("quoted" if found["quoted"] else "bare")


def _in_tables(text: str) -> Iterator[str]:
    """`name=word` for each word of a table that is under or after a name such as `token`."""
    above: dict[int, str] = {}  # the heading of each column
    for row in _rows(text) if re.search(_MAYBE, text.lower()) else []:
        above, before = above if row else {}, None
        for cell, columns in row:
            for word in re.finditer(r"\S+", cell):  # a single space may part two columns
                names = {before, *map(above.get, columns[word.start() : word.end()])}
                yield from (f"{name}={word[0]}" for name in names if name)
            is_a_phrase = len(row) == 1 and " " in cell  # such as "import secrets"
            if _HEADING.fullmatch(cell) and not is_a_phrase:
                before = cell.replace(" ", "_")
                above |= dict.fromkeys(columns, before)


def _rows(text: str) -> Iterator[list[tuple[str, range]]]:
    """The cells of each printed line, each line of CSV and each HTML row, with their columns."""
    for line in text.splitlines():
        yield [(cell[0], range(*cell.span())) for cell in _CELL.finditer(line)]
    in_csv = (line.split(",") if "," in line else [] for line in text.splitlines())
    in_html = (re.findall(r"<t[hd]\b[^<>]*>([^<]*)", row) for row in text.split("<tr"))
    for cells in itertools.chain([[]], in_csv, in_html):
        yield [(html.unescape(cell), range(index, index + 1)) for index, cell in enumerate(cells)]


class Secrets:
    """Those of this process's environment, of `variables`, and those that `learn` has met."""

    def __init__(self, variables: Iterable[tuple[str, str]] = ()) -> None:
        # By each spelling of each secret: the start that gives it away, and its mask.
        self._masks: dict[str, tuple[str, str]] = {}
        for name, value in sorted({*in_environment(), *variables}):
            if _is_secret(name, value):
                self._add(value, f"${{{name}}}")
            self.learn(value)

    def learn(self, data: Any) -> bool:
        """Note the secrets in any text, list or dict. Returns whether it holds one."""
        texts, holds_one = set[str](), False
        for name, value in _values(data):
            holds_one |= _is_password(name, value)
            if isinstance(value, str):
                texts.add(_COLORS.sub("", value))
                if _is_secret(name, value):
                    self._add(value, MASK)
        texts |= {cell for text in texts for cell in _in_tables(text)}
        joined = "\n'\"\n".join(sorted(texts))  # which ends any secret
        for start, end in _places(joined):
            holds_one = True
            if not _ORDINARY.fullmatch(value := joined[start:end]):
                self._add(value, MASK)
        return holds_one or any(start in joined for start, _ in self._masks.values())

    def _add(self, value: str, mask: str) -> None:
        lines = [line for line in value.splitlines() if len(line) > 20 and "-----" not in line]
        for plain in {value, value.strip(), unquote(value), *lines}:
            escaped = {plain, repr(plain)[1:-1], json.dumps(plain)[1:-1]}
            in_html = {html.escape(each, quotes) for each in escaped for quotes in (True, False)}
            raw = os.fsencode(plain)
            in_urls = {quote(raw, safe=""), quote_plus(raw)}
            for spelling in {*escaped, *in_html, *in_urls, base64.b64encode(raw).decode()}:
                start = spelling[:_SHORTEST_PART]
                is_telling = re.search(r"\d|[a-z][A-Z]", start) and "://" not in start
                self._masks.setdefault(spelling, (start if is_telling else spelling, mask))

    def masked(self, text: str) -> str:
        present = {whole: each for whole, each in self._masks.items() if each[0] in text}
        for whole in sorted(present, key=len, reverse=True):
            text = text.replace(whole, present[whole][1])
        for start, mask in present.values():  # what is left is cut short
            before, *parts = text.split(start)
            rests = [whole.removeprefix(start) for whole in present if whole.startswith(start)]
            text = before + "".join(mask + _after_common_start(part, rests) for part in parts)
        for start_at, end in sorted(set(_places(text)), reverse=True):
            if not text.startswith(("${", MASK), start_at):
                text = text[:start_at] + MASK + text[end:]
        return text

    def without(self, data: Any, name: str = "") -> Any:
        """A copy of any text, list or dict, with each secret masked."""
        if isinstance(data, dict):
            return {self.masked(k): self.without(item, k) for k, item in data.items()}
        if isinstance(data, list | tuple):
            return [self.without(item, name) for item in data]
        if _is_password(name, data):
            return MASK
        return self.masked(data) if isinstance(data, str) else data


def masked(text: str) -> str:
    """For text that leaves by another way than a stored run: a message, or a saved script."""
    known = Secrets()
    known.learn(text)
    return known.masked(text)


def abridged(text: str) -> str:
    """The first words and the last lines of a long text. Another cut could disguise a secret."""
    if len(text) <= 2 * _KEPT_AT_EACH_END:
        return text
    head = text[: max(text.rfind(gap, 0, _KEPT_AT_EACH_END) for gap in " \n") + 1]
    tail = text[-_KEPT_AT_EACH_END:].partition("\n")[2]
    return f"{head}\n[{len(text) - len(head) - len(tail):,} characters are left out here.]\n{tail}"


def _after_common_start(text: str, others: list[str]) -> str:
    common = (os.path.commonprefix([text, other]) for other in others)  # noqa: RUF071 (no paths)
    return text[max(map(len, common)) :]


def _is_password(name: str, value: Any) -> bool:
    """Under such a name, even an ordinary word or a number is one."""
    return bool(value and type(value) in (str, int) and _ONLY_A_PASSWORD.search(name))


def _values(data: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each key and each plain value in `data`, with the key that it is under."""
    if isinstance(data, dict):
        for key, item in data.items():
            yield "", str(key)
            yield from _values(item, str(key))
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _values(item, name)
    else:
        yield name, data
