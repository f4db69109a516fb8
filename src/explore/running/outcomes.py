"""How one call ended, whether it ran in this process or in another."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from explore.errors import one_line
from explore.running import interrupts

Call = Callable[[], Any]
Ending = Literal["returned", "error", "crash", "timeout", "interrupted"]
NOT_FINISHED = "interrupted before this case finished; run it again"


class NeedsNewProcess(BaseException):
    """What earlier calls left in a shared process keeps this one from running there."""


@dataclass(frozen=True)
class Outcome:
    """`value` is what the call returned. Of a generator it is what that yielded, however it ended.

    An interrupted call has a value too if it returned one, which is then made of partial results.
    """

    ending: Ending
    value: Any = None
    detail: str = ""
    log: str = ""  # the traceback; in another process, after the end of what the call printed
    error: BaseException | None = None  # if it was raised in this process

    def returned(self) -> Any:
        """The value. Any other ending is raised."""
        if self.ending == "interrupted":
            raise KeyboardInterrupt
        if self.ending != "returned":
            raise self.error or RuntimeError(f"{self.ending}: {self.detail}\n{self.log}")
        return self.value


INTERRUPTED = Outcome("interrupted", detail=NOT_FINISHED)


def attempt(call: Call, on_item: Callable[[Any], None] | None = None) -> Outcome:
    """Make the call here, within a scope of `interrupts`. `on_item` takes what it yields."""
    value: Any = None
    try:
        with interrupts.breakable():
            if inspect.isgenerator(value := call()):
                items, value = value, []
                for item in items:
                    (on_item or value.append)(item)
    except (Exception, SystemExit) as error:
        if not interrupts.requested():  # some libraries turn an interrupt into an error
            return Outcome("error", value, one_line(error), traceback.format_exc(), error)
    if interrupts.requested():
        return Outcome("interrupted", value, NOT_FINISHED)
    return Outcome("returned", value)
