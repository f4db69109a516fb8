"""A grouped-query split in every mode, on TPU and on Neuron. This has never run on either."""

from collections.abc import Iterator
from dataclasses import replace

from explore import host
from explore.results import Result
from explore.topics.split import catalog, checking
from explore.topics.split.settings import Settings

_PROBE = "grouped_query"
_HOSTS = {"tpu": "a Cloud TPU VM", "neuron": "a Trainium or Inferentia instance"}


def checks() -> Iterator[Result]:
    for device, where in _HOSTS.items():
        if device in host.devices():
            yield from catalog.survey([_PROBE], device=device)
            continue
        why = f"There is no {device} device here. Run this on {where}, with its torch-xla."
        cases = checking.blanks(_PROBE, None, (True, False), Settings(device.upper()))
        yield from (replace(case, detail=why) for case in cases)
