"""The limit on what one cell of a batch run prints. It acts in the kernel, before text is sent."""

from typing import Any

HEAD_CHARACTERS = 900_000
TAIL_CHARACTERS = 100_000


class PrintLimit:
    """Takes over a stream's `write`, and passes on the first and the last lines of each cell."""

    def __init__(self, stream: Any) -> None:
        self._write, stream.write = stream.write, self.write
        self._sent, self._held, self._tail = 0, 0, ""

    def write(self, text: str) -> int:
        if not self._held and self._sent + len(text) <= HEAD_CHARACTERS:
            self._sent += len(text)
            return int(self._write(text))
        # Only whole lines are kept, so that no secret is cut where it could not be recognized.
        fitting = 0 if self._held else text.rfind("\n", 0, HEAD_CHARACTERS - self._sent) + 1
        if fitting:
            self._write(text[:fitting])
        self._held += len(text) - fitting
        self._tail += text[max(fitting, len(text) - TAIL_CHARACTERS) :]
        if len(self._tail) > 2 * TAIL_CHARACTERS:
            self._tail = self._tail[-TAIL_CHARACTERS:]
        return len(text)

    def end_cell(self) -> None:
        tail = self._tail
        if self._held > TAIL_CHARACTERS:
            tail = tail[-TAIL_CHARACTERS:].partition("\n")[2]
            tail = f"\n[{self._held - len(tail):,} characters are left out here.]\n{tail}"
        if tail:
            self._write(tail)
        self._sent, self._held, self._tail = 0, 0, ""
