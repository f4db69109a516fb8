"""Each finding has a script that fails, with only torch and torch-xla where that can be."""

import collections
import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from explore import host
from explore.topics import split
from explore.topics.split import checks, hardware, probes
from explore.topics.split.program import capture
from explore.topics.split.reproducers import script_parts
from explore.topics.split.settings import Settings

pytestmark = pytest.mark.needs("torch_xla")


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def one(fn, *inputs, **options):
    options = {"device": "cpu", "modes": "lazy", "functionalization": False, **options}
    (result,) = split.check(fn, *inputs, **options)
    return result


def reproducer(fn, *inputs, **options):
    return one(fn, *inputs, **options).artifacts["reproducer"]


class Cutter(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = nn.Linear(4, 12)

    def forward(self, x, scale):
        return self.fused(x).split([8, 4], -1)[1] * scale


def test_a_modules_script_fails_in_a_new_process_and_only_by_the_bug():
    script = reproducer(Cutter(), data(3, 4), kwargs={"scale": 2})
    assert "explore" not in script and "class Cutter(nn.Module)" in script
    assert "torch-xla 2." in script and ".backward()" in script
    cured = script.replace('FUNCTIONALIZATION"] = "1"', 'FUNCTIONALIZATION"] = "0"')
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Tensor-likes are not close" in done.stderr
    assert not checks.ask(capture(abs, (), {}), Settings("CPU"), 60, "fails", cured)


def test_torchs_own_layers_are_written_from_their_repr():
    model = nn.Sequential(collections.OrderedDict(norm=nn.BatchNorm1d(3, momentum=1.0)))
    script = reproducer(model, data(2, 3), functionalization=True)
    assert "norm=torch.nn.BatchNorm1d(3, eps=1e-05, momentum=1.0" in script


def test_a_crash_has_a_script_of_its_own():
    result = one(lambda x: os.abort() if x.device.type == "xla" else x, data(2))
    script = result.artifacts["reproducer"]
    assert (result.verdict, "os.abort()" in script, "explore" in script) == ("crash", True, False)


def test_a_fault_that_random_data_hides_takes_its_own_data_along():
    def fn(x):
        return x + (x == 7) * (x.device.type == "xla")

    script = reproducer(fn, torch.tensor([1.0, 7.0]))
    assert "torch.tensor([1.0, 7.0]" in script
    with pytest.raises(AssertionError, match="is 8, expected 7"):
        exec(script, {})


@pytest.mark.parametrize(("limit", "said"), [(1 << 20, "the real ones"), (100, "too large")])
def test_a_model_that_cannot_be_built_again_is_pickled(limit, said, monkeypatch):
    class Sized(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.fused = nn.Linear(width, 12)

        def forward(self, x):
            return self.fused(x).split([8, 4], -1)

    monkeypatch.setattr(script_parts, "MAX_EMBEDDED_BYTES", limit)
    script = reproducer(Sized(4), data(3, 4))
    assert "# class Sized(nn.Module):" in script and said in script.replace("\n#", "")
    with pytest.raises(AssertionError, match="values differ"):
        exec(script, {})


LIBRARY = """
import torch
import split_tables

SCALE = torch.tensor([2.0, 3.0], requires_grad=True)
UNREAD = torch.eye(2).to_sparse()
_cache = {}

def shift(x):
    return _cache.setdefault("ones", torch.ones_like(x)) + split_tables.SHIFT

class Layer(torch.nn.Module):
    BIAS = torch.tensor([1.0, 5.0])

    def forward(self, x):
        y = x * SCALE + shift(x) + self.BIAS
        return y + (x.device.type == "xla") * self.fault * (SCALE - SCALE.detach())
"""


def test_tensors_in_an_imported_modules_globals_are_moved(tmp_path, monkeypatch):
    (tmp_path / "split_tables.py").write_text("import torch\nSHIFT = torch.tensor([1.0, 2.0])")
    (tmp_path / "split_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module("split_library")
    layer = library.Layer()
    layer.fault = 0
    for mode in ("lazy", "trace", "export"):
        result = one(layer, data(3, 2), modes=mode)
        assert result.verdict == "pass", result.detail
    layer.fault = 1
    assert "gradient of SCALE" in one(layer, data(3, 2)).detail
    assert (library.SCALE.grad, library._cache) == (None, {})


def test_the_hardware_checks_use_the_device_that_is_present(monkeypatch):
    """Against a mock, in which the CPU stands in for the TPU."""
    asked = []

    def survey(names, device):
        asked.append(device)
        return split.survey(names, device="cpu", modes="lazy")

    monkeypatch.setattr(host, "devices", lambda: {"tpu": "TPU v5e", "cpu": "a CPU"})
    monkeypatch.setattr(probes, "survey", survey)
    monkeypatch.setattr(hardware, "tpu_obstacle", lambda: None)
    on, off, *rest = hardware.checks()
    assert (asked, on.verdict, off.verdict) == (["tpu"], "pass", "wrong")
    assert {(r.check, r.verdict, "NEURON" in r.backend) for r in rest} == {
        (on.check, "skipped", True)
    }


def test_the_hardware_checks_on_a_host_with_few_packages():
    script = """
import importlib.metadata, sys
absent = "torch_xla cloudpickle IPython matplotlib pydantic click"
sys.modules.update(dict.fromkeys(absent.split()))
from explore.topics.split import hardware
importlib.metadata.distributions = lambda **query: []
hardware.host.devices = lambda: {"tpu": "a TPU", "cuda": "a GPU", "cpu": "a CPU"}
print(sorted({(r.verdict, r.detail[:18]) for r in hardware.checks()}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    expected = [("skipped", "Not installed: lib"), ("skipped", "There is no Neuron")]
    assert done.stdout == f"{expected}\n", done.stderr
