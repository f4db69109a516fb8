"""A scheduler's address, and whether it is safe to use, judged from its text alone."""

import ipaddress
import json
import re
from pathlib import Path

from explore.errors import InputError, one_line

_DEFAULT_PORT = 8786
_FORM = re.compile(
    r"(?:(?P<scheme>[a-z]+)://)?(?P<host>[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?/?"
)


def checked(typed: str, *, has_certificates: bool = False, allow_insecure: bool = False) -> str:
    """The address in full, from `[tcp|tls://]HOST[:PORT]` or from Dask's `--scheduler-file`."""
    text = _from_file(Path(typed)) if typed.lower().endswith(".json") else typed
    found = _FORM.fullmatch(text.strip().lower())
    if not found or not 0 < int(found["port"] or _DEFAULT_PORT) < 2**16:
        raise InputError(f"A scheduler's address is like tls://HOST:8786, not {text[:200]!r}.")
    scheme = found["scheme"] or ("tls" if has_certificates else "tcp")
    if scheme not in ("tcp", "tls"):
        hint = " That is the dashboard's." if scheme.startswith("http") else ""
        raise InputError(f"A scheduler's address starts with tcp:// or tls://, not {scheme}.{hint}")
    address = f"{scheme}://{found['host']}:{int(found['port'] or _DEFAULT_PORT)}"
    if scheme == "tcp" and has_certificates:
        raise InputError(f"{address} would not use the certificates. Write tls:// for tcp://.")
    if scheme == "tcp" and not (allow_insecure or _is_loopback(found["host"])):
        raise InputError(
            f"{address} is off loopback and has no TLS, and workers execute whatever they are "
            "sent. Use tls:// with --tls-ca-file, --tls-cert and --tls-key, or an SSH tunnel; or, "
            "on a network where you trust everyone, --allow-insecure."
        )
    return address


def is_unwritten_file(typed: str) -> bool:
    path = Path(typed)
    return path.suffix.lower() == ".json" and not (path.exists() and path.stat().st_size)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _from_file(path: Path) -> str:
    try:
        return str(json.loads(path.read_bytes())["address"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is no scheduler file of Dask's ({one_line(error)}).") from None
