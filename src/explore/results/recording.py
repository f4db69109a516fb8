"""`record`: show results in a cell and embed them there for the batch runner."""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable
from html import escape
from itertools import islice
from typing import Any

from explore.results import display
from explore.results.collection import Results, from_payload, to_payload
from explore.results.result import MAX_CASES, Result, split_duplicates
from explore.running.progress import in_notebook

MIME_TYPE = "application/vnd.explore.results+json"


def record(results: Result | Iterable[Result], *, headline: str | None = None) -> None:
    """Display `results` and make them part of the report.

    `results` is one Result or several. `headline` is one plain sentence, computed from the results.
    A notebook's first headline is the answer that its page shows under the title.

    Outside a notebook this prints. In a worker process or an isolated case it raises, because
    nothing that such a process displays reaches the notebook.
    """
    if _in_worker_process():
        raise RuntimeError(
            "record was called in a worker process, from which results cannot reach the report. "
            "Return them from the function, and call record in the notebook."
        )
    if not isinstance(results, Result | Iterable) or isinstance(results, str | dict):
        raise TypeError(
            f"record takes Results, as sweep and race return them, not {type(results).__name__}"
        )
    if headline is not None and not isinstance(headline, str):
        raise TypeError(f"headline must be text, not {type(headline).__name__}")
    given = Results([results] if isinstance(results, Result) else islice(results, MAX_CASES + 1))
    if len(given) > MAX_CASES:
        raise ValueError(f"record takes at most {MAX_CASES:,} results at once.")
    kept, duplicate = split_duplicates(given)
    if duplicate:
        raise ValueError(duplicate)

    if not in_notebook():
        print(_as_text(kept, headline))
        return
    from IPython.display import display as show

    bundle = as_output(kept, headline)
    show(bundle, raw=True)
    shell = sys.modules["IPython"].get_ipython()
    if not hasattr(shell.display_pub, "pub_socket"):  # %%capture hides it, but must not lose it
        hidden = {"data": {MIME_TYPE: bundle[MIME_TYPE], "text/plain": ""}, "metadata": {}}
        shell.kernel.send_response(shell.kernel.iopub_socket, "display_data", hidden)
    # Outputs leave through two threads, Python's and then ZeroMQ's. Wait for the first and give
    # the second a moment, so that a crash on the very next line does not take the record with it.
    sys.stdout.flush()
    time.sleep(0.02)


def as_output(results: list[Result], headline: str | None) -> dict[str, Any]:
    """What a cell's output holds of a record: its data, its HTML and its text."""
    lead = f"<p><b>{escape(headline)}</b></p>" if headline else ""
    # As one string: a notebook file sorts the keys of JSON outputs, and a case's order matters.
    payload = json.dumps({**to_payload(results), "headline": headline}, allow_nan=False)
    return {
        MIME_TYPE: {"json": payload},
        "text/html": _encodable(lead + (display.html(results) if results or not lead else "")),
        "text/plain": _encodable(_as_text(results, headline)),
    }


def _as_text(results: list[Result], headline: str | None) -> str:
    return "\n".join(filter(None, [headline, display.text(results)]))


def read_record(embedded: Any) -> tuple[Results, str | None]:
    """The results and the headline of an output's `MIME_TYPE` entry."""
    payload = json.loads(embedded["json"])
    return from_payload(payload), payload.get("headline")


def _in_worker_process() -> bool:
    if in_notebook():  # a fork of the kernel looks like the kernel, but has another process id
        session = getattr(sys.modules["IPython"].get_ipython().kernel, "session", None)
        return bool(session and session.pid != os.getpid())
    is_isolated_case = any("explore.running.fork_server import" in word for word in sys.orig_argv)
    is_under_a_kernel = "JPY_PARENT_PID" in os.environ or "EXPLORE_SEED" in os.environ
    return is_isolated_case or (is_under_a_kernel and multiprocessing.parent_process() is not None)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
