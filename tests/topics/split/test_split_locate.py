"""`locate` agrees with `check`, names the right place, and writes a script that fails."""

import contextlib
import copy
import os
import subprocess
import sys

import numpy
import pytest
import torch
from torch import nn

from explore.errors import InputError
from explore.topics import split

pytestmark = pytest.mark.needs("torch_xla")

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
ALL_MATCH = "No single op is wrong"


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def locate(fn, *inputs, **options):
    return split.locate(fn, *inputs, device="cpu", **{"functionalization": False, **options})


def verdicts(fn, *inputs, modes="lazy", **options):
    return [r.verdict for r in split.check(fn, *inputs, device="cpu", modes=modes, **options)]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).split([16, 8, 8], dim=-1)
        q, k, v = (t.unflatten(-1, (-1, 4)).transpose(1, 2) for t in (q, k, v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return x + mixed.transpose(1, 2).flatten(2)


def transformer(dtype=torch.float32):
    torch.manual_seed(0)
    blocks = nn.Sequential(nn.LayerNorm(16), Attention())
    return nn.Sequential(nn.Embedding(32, 16), blocks).to(dtype), torch.randint(32, (2, 6))


@DTYPES
@pytest.mark.slow
def test_a_grouped_query_transformer(dtype, capsys):
    model, tokens = transformer(dtype)
    before = copy.deepcopy(model.state_dict())
    assert verdicts(model, tokens) == ["pass", "wrong"]

    fault = split.locate(model, tokens, device="cpu")
    assert (fault.op, fault.phase) == ("aten::split_with_sizes", "forward")
    assert (fault.functionalization, "functionalization off" in repr(fault)) == (False, True)
    assert (fault.module, fault.filename) == ("1.1", __file__)
    assert fault.line == "q, k, v = self.qkv(x).split([16, 8, 8], dim=-1)"
    assert fault.lineno == Attention.forward.__code__.co_firstlineno + 1
    pieces = torch.empty(2, 6, 32).split([16, 8, 8], dim=-1)
    assert [(t.shape, t.strides, t.offset) for t in fault.outputs] == [
        (t.shape, t.stride(), t.storage_offset()) for t in pieces
    ]
    assert "strides [192, 32, 1], offset 16" in repr(fault)

    cure = {"functionalization": True} if dtype == torch.float32 else {"prepare": split.use_slices}
    assert locate(model, tokens, **cure) is None
    assert ALL_MATCH in capsys.readouterr().out
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_with_slices_the_transformer_passes_in_lazy_and_compile():
    options = {"functionalization": False, "prepare": split.use_slices}
    assert verdicts(*transformer(), modes=["lazy", "compile"], **options) == ["pass", "pass"]


@DTYPES
@pytest.mark.needs("transformers")
@pytest.mark.slow
def test_a_transformers_model_with_its_cache(dtype, capsys):
    from transformers import GPTBigCodeConfig, GPTBigCodeModel

    torch.manual_seed(0)
    config = GPTBigCodeConfig(vocab_size=32, n_embd=16, n_head=2, n_layer=1)
    model = GPTBigCodeModel(config).eval().requires_grad_(False).to(dtype)
    kwargs = {"input_ids": torch.randint(32, (2, 6)), "use_cache": True}
    on, off = split.check(model, kwargs=kwargs, device="cpu", modes="lazy")
    assert (on.verdict, off.verdict) == ("pass", "wrong")
    assert "layers[0].keys" in off.artifacts["what differs"]

    fault = locate(model, kwargs=kwargs)
    assert (fault.op, fault.module) == ("aten::split_with_sizes", "h.0.attn")
    assert "c_attn(hidden_states)" in fault.line
    assert locate(model, kwargs=kwargs, functionalization=True) is None
    assert ALL_MATCH in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("expand_then_write_base", "x.add_(1)", "aten.expand"),
        ("write_view_after_sync", "view.add_(1)", "torch_xla.sync()"),
    ],
)
def test_an_aliasing_bug_is_laid_at_the_write(name, line, cause):
    probe = split.PROBES[name]
    fault = locate(probe.fn, data(*probe.shape))
    assert (fault.op, fault.line) == ("aten::add_.Tensor", line)
    assert "does not reach" in fault.detail
    assert cause in fault.reproducer


def test_of_several_writes_the_lost_one_is_named():
    def fn(x):
        y = x * 2
        first, second = y[0], y[1]
        print(first)  # which parts it from y
        second.add_(1)
        first.mul_(3)
        second.add_(1)
        return y

    fault = locate(fn, data(3, 4))
    assert (fault.line, "mul_" in fault.reproducer) == ("first.mul_(3)", True)


@pytest.mark.parametrize("functionalization", [False, True])
def test_stepping_does_not_itself_break_views(functionalization, capsys):
    def fn(x):
        cache = x.new_zeros(3, 4)
        flat = cache.view(-1)
        for row in range(2):
            cache[row] = x[row] * 2
        picked = torch.zeros_like(x, dtype=torch.long).topk(2).indices.sort().values.diff() > 0
        return copy.deepcopy(flat + 1), x.t().reshape(-1), picked

    assert locate(fn, data(3, 4), functionalization=functionalization) is None
    assert ALL_MATCH in capsys.readouterr().out


@pytest.mark.slow
def test_the_reproducer_fails_by_itself_and_one_call_at_its_top_cures_it(tmp_path):
    fault = locate(lambda x: x.exp().split([8, 2, 2], -1), data(2, 3, 12))
    fault.save(tmp_path / "bug.py")
    assert len(fault.reproducer.splitlines()) <= 20
    assert "explore" not in fault.reproducer
    cure = "from explore.topics import split\nsplit.use_slices()\n"
    (tmp_path / "cured.py").write_text(cure + fault.reproducer)
    options = {"env": os.environ | {"PJRT_DEVICE": "CPU"}, "stderr": subprocess.PIPE, "text": True}
    runs = [
        subprocess.Popen([sys.executable, tmp_path / name], **options)
        for name in ("bug.py", "cured.py")
    ]
    complaints = [run.communicate()[1] for run in runs]
    assert [run.returncode for run in runs] == [1, 0], complaints
    assert "Tensor-likes are not equal" in complaints[0]


def plant_in_tanh_backward(scale):
    def kernel(gradient, output):
        return gradient * (1 - output * output) * scale

    return lambda: torch.library.impl("aten::tanh_backward", "XLA", kernel)


@pytest.mark.parametrize("scale", [2.0, 1.0001])
def test_a_fault_in_the_backward_pass_is_laid_at_its_forward_line(scale, tmp_path):
    class Squash(nn.Module):
        def forward(self, x):
            y = x.tanh()
            return y * 3

    model = nn.Sequential(nn.Identity(), Squash())
    fault = locate(model, data(8).requires_grad_(), prepare=plant_in_tanh_backward(scale))
    assert (fault.op, fault.phase) == ("aten::tanh_backward", "backward")
    assert (fault.module, fault.line, "precision" in fault.detail) == ("1", "y = x.tanh()", False)
    # The fault is in the planted kernel, so no script that needs only torch-xla shows it.
    with pytest.raises(ValueError, match="did not fail by itself"):
        fault.save(tmp_path / "bug.py")


def test_a_side_result_counts_only_if_it_is_used(capsys):
    """XLA's total weight of a loss differs from the CPU's, and its backward pass ignores that."""
    x, labels = data(4, 5).requires_grad_(), torch.tensor([0, 1, 2, -100])
    assert locate(nn.functional.cross_entropy, x, labels) is None
    assert ALL_MATCH in capsys.readouterr().out
    used = locate(
        lambda x, y: torch.ops.aten.nll_loss_forward(x, y, None, 1, -100)[1] * 2, x, labels
    )
    assert (used.op, "output[1]" in used.detail) == ("aten::nll_loss_forward", True)


def test_a_side_result_is_not_blamed_for_a_fault_of_the_op_that_reads_it():
    def plant():
        torch.library.impl("aten::nll_loss_backward", "XLA", lambda gradient, x, *_: x * gradient)

    x, labels = data(4, 5).requires_grad_(), torch.tensor([0, 1, 2, 3])
    fault = locate(nn.functional.cross_entropy, x, labels, prepare=plant)
    assert fault.op == "aten::nll_loss_backward"


def test_an_op_that_raises_and_a_statistic_that_is_written():
    raising = locate(torch.block_diag, data(1, 4))
    assert (raising.op, "it raises" in raising.detail) == ("aten::block_diag", True)
    assert "block_diag" in raising.reproducer

    def caught(x):
        with contextlib.suppress(RuntimeError):
            torch.block_diag(x[:1])
        return x.split([3, 1], -1)

    assert locate(caught, data(3, 4)).op == "aten::split_with_sizes"
    norm = locate(nn.BatchNorm1d(3), data(4, 3), functionalization=True)
    assert (norm.op, "running_var" in norm.detail) == ("aten::native_batch_norm", True)
    frozen = locate(nn.BatchNorm1d(3).eval(), data(4, 3), functionalization=True)
    assert (frozen.op, "it raises" in frozen.detail) == ("aten::native_batch_norm_backward", True)


def test_a_fault_that_needs_its_own_values_saves_them_beside_its_script(tmp_path):
    fault = locate(lambda x: x.sum(0), data(2048, 4).bfloat16())
    assert (fault.op, "loses precision" in fault.detail) == ("aten::sum.dim_IntList", True)
    assert len(fault.reproducer) < 3000
    fault.save(tmp_path / "bug.py")
    (values,) = numpy.load(tmp_path / "bug.data.npz").values()
    assert torch.equal(torch.from_numpy(values).view(torch.bfloat16), data(2048, 4).bfloat16())


def test_a_sum_that_cancels_exactly_only_loses_precision():
    # As the gradient of a key's bias does. In bf16, XLA adds 1/512 to 1 and gets 1.
    x = torch.tensor([1, 1 / 512, -1]).repeat(4, 1).t().bfloat16()
    assert "loses precision" in locate(lambda x: x.sum(0), x).detail


def test_random_ops_are_stepped_over(capsys):
    assert locate(nn.Dropout(), data(64)) is None
    assert "bernoulli" in capsys.readouterr().out
    fault = locate(lambda x: nn.functional.dropout(x).split([3, 1], -1), data(8, 4))
    assert fault.op == "aten::split_with_sizes"


@pytest.mark.parametrize(
    ("fn", "said"),
    [
        (lambda x: x + (x.device.type == "xla"), "Yet the result as a whole is wrong"),
        (lambda x: x.split([3, 1], -1)[0] * 0, "The result is right on these inputs"),
    ],
)
def test_it_says_why_it_names_no_op(fn, said, capsys):
    assert locate(fn, data(3, 4)) is None
    assert said in capsys.readouterr().out


def test_bad_arguments_to_locate():
    with pytest.raises(InputError, match="True, False or both"):
        locate(torch.sin, data(1), functionalization="off")
    with pytest.raises(InputError, match="raises in CPU eager too"):
        locate(lambda x: x @ x, data(2, 3))


def test_repeated_writes_do_not_grow_the_graph(capsys):
    """A graph that grew would need a new compile for each write, and quadratic time."""

    def fn(x):
        compiles = []
        for _ in range(6):
            x[0].add_(2)
            if x.device.type == "xla":
                compiles.append(sys.modules["explore.topics.split.worker.xla"].compiles())
        assert len(set(compiles[2:])) <= 1, compiles
        return x

    assert locate(fn, data(3, 4)) is None
    assert capsys.readouterr().out.endswith("matches the CPU to rounding.\n")


class Chunks(nn.Module):
    def forward(self, x):
        q, k, v = x.chunk(3, -1)
        return q * k + v


def test_a_fault_that_only_export_has(capsys):
    model, x = nn.Sequential(nn.Linear(4, 12), nn.Sequential(Chunks())), data(3, 4)
    assert locate(model, x) is None
    fault = locate(model, x, mode="export")
    assert (fault.op, fault.module, fault.module_class) == (
        "aten::split_with_sizes",
        "1.0",
        "Chunks",
    )
    assert (fault.line, "split_with_sizes" in fault.reproducer) == (
        "q, k, v = x.chunk(3, -1)",
        True,
    )
    assert locate(model, x, mode="export", functionalization=True) is None
    with pytest.raises(InputError, match="Unknown mode 'eager'"):
        locate(model, x, mode="eager")


def test_a_fault_under_compile():
    fault = locate(*transformer(), mode="compile")
    assert (fault.op, fault.module, fault.filename) == ("aten::split_with_sizes", "1.1", __file__)
    assert fault.line == "q, k, v = self.qkv(x).split([16, 8, 8], dim=-1)"


def write_to_a_copy(x):
    x[0].add_(1)
    y = x.t().contiguous()
    y.zero_()
    return x


def fill_through_unfold(x):
    y = x * 2
    y[0].add_(1)
    y.view(-1).unfold(0, 2, 3).fill_(5)
    return y


def write_to_an_expanded_slice(x):
    rows = (x[0] * 1).expand(3, -1)
    rows[:, 1:] += 100
    return rows


@pytest.mark.parametrize(
    ("fn", "line", "said"),
    [
        (write_to_a_copy, "y.zero_()", "also changes input[0]"),
        (fill_through_unfold, "y.view(-1).unfold(0, 2, 3).fill_(5)", "leaves wrong values"),
        (
            write_to_an_expanded_slice,
            "rows[:, 1:] += 100",
            "CPU refuses this call, and XLA accepts",
        ),
    ],
)
def test_a_write_is_named_with_functionalization_on(fn, line, said):
    fault = locate(fn, data(3, 4), functionalization=True)
    assert (fault.line, said in fault.detail) == (line, True), fault


def test_equal_draws_are_wrong_and_other_draws_are_not():
    x = -data(32).abs()
    on, off = split.check(nn.RReLU(), x, device="cpu", modes="lazy")
    assert (on.verdict, off.verdict, "the same number" in off.detail) == ("pass", "wrong", True)
    assert locate(nn.RReLU(), x).op == "aten::rrelu_with_noise"


def test_every_distinct_fault_is_listed_once_and_nothing_downstream_is_blamed():
    def fn(x):
        for _ in range(2):
            x = x / x.norm(float("inf"))
        block = torch.block_diag(x[:1]).exp()
        doubled = x * 2
        rows = doubled[:1].expand(5, 4)
        doubled.add_(1)
        return x.amax() + 1, block, (rows * 3).sin()

    faults = split.locate_all(fn, data(3, 4), device="cpu", functionalization=False)
    names = ["norm.ScalarOpt_dim", "block_diag", "amax", "add_.Tensor"]
    assert [fault.op.removeprefix("aten::") for fault in faults] == names
    assert all(fault.reproducer for fault in faults)


def test_an_op_that_crashes_is_listed_and_the_search_goes_on():
    def plant():
        torch.library.impl("aten::erf", "XLA", lambda x: os.abort())

    faults = split.locate_all(lambda x: x.erf().amax(), data(3, 4), device="cpu", prepare=plant)
    assert [(fault.op, "SIGABRT" in fault.detail) for fault in faults] == [
        ("aten::erf", True),
        ("aten::amax", False),
    ]


@pytest.mark.needs("transformers")
def test_an_op_that_raises_in_a_transformers_model_has_its_module():
    from transformers import MixtralConfig, MixtralModel

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    model = MixtralModel(config).eval().requires_grad_(False)
    fault, *_ = split.locate_all(model, torch.arange(6)[None], device="cpu", functionalization=True)
    assert (fault.op, fault.module) == ("aten::histc", "layers.0.mlp.experts")
    assert "torch.histc(" in fault.line and "it raises" in fault.detail
