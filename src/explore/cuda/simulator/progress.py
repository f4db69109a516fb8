"""The progress bar of a simulation, which appears only once that has taken a while."""

import contextlib
from collections.abc import Callable
from time import monotonic

from explore.running.progress import progress

QUIET_SECONDS = 2.0


class Progress(contextlib.ExitStack):
    """A wave is expected to take as many steps as the one before, and the first, the limit."""

    def __init__(self, waves: int, max_steps: int) -> None:
        super().__init__()
        self._waves, self._expected, self._started = waves, max_steps, monotonic()
        self._waves_done = self._steps = self._percent = 0
        self._advance: Callable[[], None] | None = None

    def end_wave(self) -> None:
        self._waves_done, self._expected, self._steps = self._waves_done + 1, self._steps, 0

    def count(self, steps: int) -> None:
        self._steps += steps
        if monotonic() - self._started > QUIET_SECONDS:
            self._advance = self._advance or self.enter_context(progress("simulation, %", 100))
            waves = self._waves_done + min(1, self._steps / self._expected)
            while self._percent < 100 * waves // self._waves:
                self._percent += 1
                self._advance()
