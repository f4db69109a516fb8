"""Each finding has a script that fails, with only torch and torch-xla where that can be."""

import collections
import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from explore.running.calls import run_one
from explore.topics import split
from explore.topics.split.cases import Settings

pytestmark = pytest.mark.needs("torch_xla")

CURE = ('FUNCTIONALIZATION"] = "1"', 'FUNCTIONALIZATION"] = "0"')


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def one(fn, *inputs, **options):
    options = {"device": "cpu", "modes": "lazy", "functionalization": False, **options}
    (result,) = split.check(fn, *inputs, **options)
    return result


def failure(script):
    """The error with which a script fails in a new process, or None if it runs to its end."""
    answer = run_one(None, lambda: exec(script, {}), Settings("CPU", 60).isolation())
    return answer.detail or None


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
    assert "torch-xla 2." in script and ".backward(" in script
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Tensor-likes are not close" in done.stderr
    assert failure(script.replace(*CURE)) is None


class Dropping(Cutter):
    def __init__(self):
        super().__init__()
        self.fused = nn.Sequential(self.fused, nn.Dropout())


def test_a_layer_that_was_put_in_eval_by_itself_stays_so():
    (model := Dropping()).fused.eval()
    script = reproducer(model, data(3, 4), 2)
    assert "explore" not in script and failure(script.replace(*CURE)) is None


def test_torchs_own_layers_are_written_from_their_repr():
    model = nn.Sequential(collections.OrderedDict(norm=nn.BatchNorm1d(3, momentum=1.0)))
    script = reproducer(model, data(2, 3), functionalization=True)
    assert "torch.nn.BatchNorm1d(3, eps=1e-05, momentum=1.0" in script and "norm=" in script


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


class Sized(nn.Module):
    def __init__(self, width, parts):
        super().__init__()
        self.fused, self.sizes = nn.Linear(width, 12), [12 - parts, parts]
        self.scale = nn.Parameter(torch.ones(40, 1, 1))
        self.register_buffer("shift", torch.arange(12.0))

    def forward(self, x):
        return (self.fused(x) * self.scale + self.shift).split(self.sizes, -1)


def test_a_module_with_constructor_arguments_has_a_short_plain_script():
    script = reproducer(nn.Sequential(Sized(512, parts=4)), data(3, 512))
    assert len(script) < 2700 and "b64decode" not in script and "explore" not in script
    assert "sizes=[8, 4]" in script and "in_features=512" in script and "torch-xla 2." in script
    assert failure(script.replace(*CURE)) is None


@pytest.mark.needs("transformers")
def test_a_transformers_model_is_written_by_its_configuration():
    import transformers

    sizes = {"vocab_size": 32, "n_embd": 16, "n_head": 2, "n_layer": 1}
    config = transformers.GPTBigCodeConfig(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPTBigCodeForCausalLM(config).eval().requires_grad_(False)
    script = reproducer(model, torch.arange(12).reshape(2, 6))
    assert len(script) < 2700 and "GPTBigCodeConfig(vocab_size=32" in script
    assert f"transformers {transformers.__version__}" in script
    assert failure(script.replace(*CURE)) is None


def test_a_model_that_cannot_be_built_again_holds_neither_pickle_nor_secret(monkeypatch):
    monkeypatch.setenv("SPLIT_TEST_TOKEN", "not-4-publication")
    model = Sized(4, parts=4)
    model.counter, model.token = iter([1]), "not-4-publication"  # an iterator has no source
    script = reproducer(model, data(3, 4))
    assert "pickle" not in script and "not-4-publication" not in script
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
