"""Turns XLA's refusals, aborts and logs into errors that name the cause."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from explore.errors import nearest
from explore.topics.coloring.compiler import toolchain
from explore.topics.coloring.compiler.toolchain import XlaError
from explore.topics.coloring.dump.flags import NVSHMEM, SYMMETRIC_BUFFERS, USER_BUFFERS

if TYPE_CHECKING:
    from explore.measure.fork_server import Reply

_LOG_PREFIX = r"(?m)^[{}]\d{{4}} [\d:.]+ +\d+ [\w.-]+:\d+\] (.*)"
_COMMON_FLAGS = (NVSHMEM, USER_BUFFERS, SYMMETRIC_BUFFERS)
_LONGEST_MESSAGE = 4000


def from_reply(reply: "Reply", flags: Iterable[str], who: str = "The compiler") -> XlaError:
    """For a child that raised, died or ran out of time."""
    if unknown := re.search(r"Unknown flags? in XLA_FLAGS: (.*)", reply.log):
        names = [name for name in flags if f"--{name}=" in unknown[1]]
        if names == [NVSHMEM]:
            return _without_nvshmem(reply.log)
        name = next((name for name in names if name != NVSHMEM), unknown[1])
        hint = nearest(name, _COMMON_FLAGS) if name.startswith("xla") else ""
        message = f"Unknown flag {name!r}: jaxlib {toolchain.release()} does not have it.{hint}"
        return XlaError(message, log=reply.log)
    if reply.ending == "timeout":
        return XlaError(f"{who} was {reply.detail}. Raise timeout to wait.", "timeout", reply.log)
    if "Flag parsing failed" in reply.log:
        message = " ".join(re.findall(_LOG_PREFIX.format("E"), reply.log))
        return XlaError(f"XLA refused a flag's value. {message}".strip(), log=reply.log)
    if reply.ending == "crash":
        fatal = re.findall(_LOG_PREFIX.format("F"), reply.log)
        message = f"{who} crashed: {reply.detail}. {fatal[0] if fatal else ''}"
        return XlaError(message.strip(), "crash", reply.log)
    return XlaError(reply.detail, log=reply.log)


def from_message(message: str, text: str, log: str = "") -> XlaError:
    """For a program that XLA refused: its own words, led by the line that they are about."""
    if "NVSHMEM" in message and re.search(r"(?i)enum|unknown|invalid value", message):
        return _without_nvshmem(message)
    message = re.sub(r"^[A-Z_]+: ", "", message.strip())[:_LONGEST_MESSAGE]
    lines = text.split("\n")
    number, fault = None, message.partition("\n")[0]
    if placed := re.findall(r"(?:was parsing |-:)(\d+):\d+: (?:error: )?(.*)", message):
        line_number, fault = next((p for p in placed if not p[1].endswith(":")), placed[0])
        number = int(line_number)
    elif named := re.search(r"%([\w.-]+) = ", message):  # the verifier quotes an instruction
        defines = re.compile(rf"(?<![\w.-]){re.escape(named[1])} *= ")
        found = [n for n, line in enumerate(lines, 1) if defines.search(line)]
        number = found[0] if len(found) == 1 else None
    if number is None or not 0 < number <= len(lines):
        return XlaError(message, log=log)
    quoted = lines[number - 1].strip()[:300]
    return XlaError(f"Line {number}: {fault}\n  {quoted}\n\nXLA said: {message}", log=log)


def _without_nvshmem(log: str) -> XlaError:
    message = f"jaxlib {toolchain.release()} has no NVSHMEM backend. jaxlib 0.10.0 has it."
    return XlaError(message, "unsupported", log)
