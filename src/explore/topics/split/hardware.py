"""A grouped-query split in every mode, on TPU and on Neuron. This has never run on either."""

from collections.abc import Iterator
from dataclasses import replace

from explore import host, packages
from explore.results import Result
from explore.topics.split import checks as split_checks
from explore.topics.split.settings import Settings

_PROBE = "grouped_query"


def checks() -> Iterator[Result]:
    for device, obstacle in (("tpu", tpu_obstacle), ("neuron", neuron_obstacle)):
        if why := obstacle():
            cases = split_checks.blanks(_PROBE, None, (True, False), Settings(device.upper()))
            yield from (replace(case, detail=why) for case in cases)
        else:
            yield from split_checks.survey([_PROBE], device=device)


def tpu_obstacle() -> str | None:
    """What keeps torch-xla from a TPU. `explore doctor` asks this too."""
    if "tpu" not in host.devices():
        return "There is no TPU here. Run this on a Cloud TPU VM."
    if packages.missing(["libtpu"]):
        return "Not installed: libtpu. For torch-xla's own release: pip install 'torch-xla[tpu]'"
    return None


def neuron_obstacle() -> str | None:
    if "neuron" not in host.devices():
        return "There is no Neuron device here. Run this on a Trainium or Inferentia instance."
    if packages.missing(["torch-neuronx"]):
        return "Not installed: torch-neuronx. Install AWS's Neuron SDK, which brings its torch-xla."
    return None
