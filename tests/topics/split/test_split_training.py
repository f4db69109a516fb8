"""Training steps, written as people write them. torch-xla 2.9 has the gradient of ELU wrong."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from explore.topics import split
from explore.topics.split import checks
from explore.topics.split.cases import Settings
from explore.topics.split.program import as_call

pytestmark = pytest.mark.needs("torch_xla")

CPU = Settings("CPU", 120)
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))
Y = torch.tensor([0, 1, 2, 3])


def loss_of(model, x):
    return functional.cross_entropy(model(x), Y.to(x.device))


def tutorial(model, optimizer, x):
    loss = loss_of(model, x)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def with_autocast(model, optimizer, x):
    optimizer.zero_grad()
    with torch.autocast("xla", dtype=torch.bfloat16):
        loss = loss_of(model, x.to("xla"))
    loss.backward()
    optimizer.step()
    return loss.item()


def accumulating_with_checkpoints(model, optimizer, x):
    from torch_xla.core import xla_model
    from torch_xla.utils.checkpoint import checkpoint

    for scale in (1, 2):
        loss_of(functools.partial(checkpoint, model), (x * scale).requires_grad_()).backward()
    xla_model.optimizer_step(optimizer, barrier=True)
    optimizer.zero_grad(set_to_none=False)


def with_a_closure(model, optimizer, x):
    optimizer.step(lambda: loss_of(model, x).backward())
    optimizer.zero_grad()


def by_hand(model, optimizer, x):
    loss_of(model, x).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 1e-7 * parameter.grad
            parameter.grad.zero_()


def without_backward(model, optimizer, x):
    gradients = torch.autograd.grad(loss := loss_of(model, x), list(model.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter -= 1e-7 * gradient
    return loss


def then_another_pass(model, optimizer, x):
    by_hand(model, optimizer, x)
    model[0](x).sum().backward()


def leaving_gradients(model, optimizer, x):
    """As the generator's step of a GAN leaves them on the discriminator."""
    tutorial(model, optimizer, x)
    model[0](x).sum().backward()


def setup(activation):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), activation(), nn.Dropout(0.2), nn.Linear(16, 5))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-7), X


def judged(calls, modes="lazy", functionalization=True):
    """In one process, which compiles each graph once."""
    named = CPU.cases("step", modes, functionalization)
    calls = [(as_call(fn, inputs, None), named) for fn, *inputs in calls]
    return checks.check_calls(calls, CPU, shared=True)


@pytest.mark.parametrize(
    "step",
    [
        *(tutorial, with_autocast, accumulating_with_checkpoints, with_a_closure),
        *(by_hand, without_backward, then_another_pass, leaving_gradients),
    ],
)
def test_a_right_step_passes_and_a_wrong_gradient_cannot_hide(step):
    right, wrong = judged([(step, *setup(nn.Tanh)), (step, *setup(nn.ELU))])
    assert (right.verdict, wrong.verdict) == ("pass", "wrong"), (right.detail, wrong.detail)
    assert "gradient of input[0].0.weight" in wrong.detail


def test_an_optimizer_runs_with_all_that_it_was_given():
    def closure_step(model, optimizer, x):
        optimizer.step(lambda: loss_of(model, x).backward() or 0.0)

    def hook(optimizer, args, kwargs):
        optimizer.param_groups[0]["lr"] = 0.2 if model.weight.is_xla else 0.1

    model = nn.Linear(8, 5)
    hooked, capturable = (torch.optim.Adam(model.parameters(), capturable=c) for c in (False, True))
    hooked.register_step_pre_hook(hook)
    torch.optim.lr_scheduler.StepLR(hooked, 1)
    optimizers = torch.optim.LBFGS(model.parameters(), max_iter=1), capturable, hooked
    results = judged([(closure_step, model, optimizer, X) for optimizer in optimizers])
    assert [r.verdict for r in results] == ["pass", "pass", "wrong"], [r.detail for r in results]


def test_a_mode_for_inference_says_that_it_cannot_judge_a_step():
    assert judged([(tutorial, *setup(nn.Tanh))], ["trace", "export"]).counts() == {"unsupported": 2}


def test_dropout_gets_a_verdict_in_each_mode():
    def fn(x):
        return functional.dropout(x.t()), functional.dropout(x.split([6, 2], -1)[0])

    results = judged([(fn, X)], None, (True, False))
    assert [r.verdict for r in results] == ["pass"] * 5 + ["wrong"] * 5, [r.detail for r in results]


def test_the_cpus_draws_do_not_hide_how_compiled_dropout_scales():
    # On plain torch-xla it divides by p, and not by 1 - p. Its gradient is wrong at 0.5 too.
    calls = [(nn.Dropout(0.2), X), (nn.Dropout(0.5), X.clone().requires_grad_())]
    forward, backward = judged(calls, "compile")
    assert (forward.verdict, backward.verdict) == ("wrong", "wrong")
    assert forward.metrics["rel_l2"].value == pytest.approx(0.8 / 0.2 - 1)
    assert "gradient" in backward.detail
    fault = split.locate(*calls[0], mode="compile", device="cpu")
    assert fault.op == "aten::native_dropout"


@pytest.mark.parametrize(("mode", "functionalization"), [("lazy", False), ("compile", True)])
def test_judging_each_op_raises_no_alarm_in_a_right_bf16_step(mode, functionalization):
    # Clipping writes through `detach()`, and XLA keeps a term of the compiled Adam in fp32.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5)).bfloat16()
    call = tutorial, model, torch.optim.AdamW(model.parameters()), X.bfloat16()
    (result,) = judged([call], mode, functionalization)
    assert (result.verdict, "to rounding" in result.detail) == ("pass", True), result.detail


def test_a_wrong_update_is_found_though_the_gradients_are_right():
    def step(model, optimizer, x):
        optimizer.param_groups[0]["lr"] = 2e-7 if x.is_xla else 1e-7
        return tutorial(model, optimizer, x)

    (result,) = judged([(step, *setup(nn.Tanh))])
    assert (result.verdict, "gradient" in result.artifacts["what differs"]) == ("wrong", False)


def test_a_tensor_that_the_function_itself_tracks_has_its_gradient_compared():
    def forward(x):
        return functional.elu(x.requires_grad_())

    def saliency(x):
        (total := forward(x).sum()).backward()
        return total

    assert [r.verdict for r in judged([(forward, X), (saliency, X)])] == ["wrong", "wrong"]


@pytest.mark.parametrize("mode", ["lazy", "compile"])
def test_an_output_gets_its_own_backward_pass_whatever_pass_the_function_has_run(mode):
    def after_backward(activation, w, x):
        (loss := w.square().sum()).backward()
        return loss, activation(x)

    def after_grad(activation, w, x):  # of an inner tensor, so no gradient reaches a leaf
        torch.autograd.grad(score := (inner := w * 2).square().sum(), inner)
        return score, activation(x)

    def after_an_update(activation, w, x):
        outdated = w.square()
        w.sum().backward()
        with torch.no_grad():
            w -= w.grad
        return outdated, activation(x)

    steps = [after_backward, after_grad, after_an_update] if mode == "lazy" else [after_backward]
    tensors = X.clone().requires_grad_(), X.clone().requires_grad_()
    calls = [(step, fn, *tensors) for step in steps for fn in (torch.tanh, functional.elu)]
    results = judged(calls, mode)
    assert [r.verdict for r in results] == ["pass", "wrong"] * len(steps), results
    assert all("gradient of input[2]" in r.detail for r in results.where(verdict="wrong"))
    assert "used up the graph of output[0]" in results[0].detail


def test_a_generator_may_be_an_argument():
    def noisy(x, generator):
        return x + torch.randn(x.shape, generator=generator).to(x.device)

    (result,) = judged([(noisy, X, torch.Generator().manual_seed(3))])
    assert result.verdict == "pass", result.detail


def test_an_excuse_is_as_narrow_as_its_reason():
    def beside_outliers(x):
        return torch.cat([x.split([6, 2], -1)[1], 1000 * functional.silu(x)], -1)

    def routed(x, scores):
        return x.split([4, 4], -1)[1].gather(-1, scores.topk(2).indices)

    def pooled(x, row):  # another winner in each window of this row. Only row 0 has ties.
        indices = functional.max_pool2d(x[None], (1, 2), return_indices=True)[1][0]
        indices[row] ^= int(x.is_xla)
        return indices

    tied = torch.cat([torch.zeros(1, 4), X[1:, :4]])
    calls = [(beside_outliers, X.bfloat16()), (routed, X, tied), (pooled, tied, 1)]
    results = judged([*calls, (pooled, tied, 0)], functionalization=False)
    assert [r.verdict for r in results] == ["wrong", "wrong", "wrong", "measured"]


def test_locate_names_the_backward_op_and_not_the_optimizer():
    fault = split.locate(with_autocast, *setup(nn.ELU), device="cpu")
    assert (fault.op, fault.phase, fault.functionalization) == (
        "aten::elu_backward",
        "backward",
        True,
    )
    assert fault.module == "input[0].1"


def test_locate_names_each_op_that_loses_a_gradient():
    def fn(x):
        x.diag()  # no gradient gets here
        return functional.selu(x * 2, inplace=True).sum() + x.std(1)

    faults = split.locate_all(fn, X.clone().requires_grad_(), device="cpu", functionalization=False)
    assert {(f.op, f.phase) for f in faults} == {
        ("aten::selu_", "backward"),
        ("aten::std.dim", "backward"),
    }


def test_a_write_is_not_blamed_for_a_difference_upstream(capsys):
    def fn(x):
        total = torch.zeros_like(x)
        total[1:].add_(x[1:] * (2 if x.is_xla else 1))
        return total

    assert split.locate(fn, X, device="cpu", functionalization=True) is None
    assert "Yet the result as a whole is wrong" in capsys.readouterr().out


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_call_that_has_no_ops_is_compared_as_a_whole(phase):
    def plant():
        right = torch.einsum

        def einsum(equation, a, b):
            if torch.overrides.has_torch_function((a, b)):
                return torch.overrides.handle_torch_function(einsum, (a, b), equation, a, b)
            if a.is_xla and phase == "forward":
                return right("ij,ik->kj", a, b)
            product = right(equation, a, b)
            if a.is_xla and product.grad_fn:
                product.grad_fn.register_hook(lambda results, _: (results[0] * 2, results[1]))
            return product

        torch.einsum = einsum

    def fn(x):
        pooled = functional.max_pool2d(x[None], 2)[0]
        return torch.einsum("ij,ik->jk", pooled, pooled.sin())

    options = {"device": "cpu", "functionalization": True, "prepare": plant}
    fault = split.locate(fn, X.clone().requires_grad_(), **options)
    assert (fault.op, fault.phase, fault.filename) == ("aten::einsum", phase, __file__)


def test_an_exception_outside_any_op_has_its_module_and_line():
    class Exporter(nn.Module):
        def forward(self, x):
            return (x + 1).numpy()

    fault = split.locate(nn.Sequential(Exporter()), X, device="cpu")
    assert (fault.module, fault.line) == ("0", "return (x + 1).numpy()")
    assert "only XLA raises TypeError" in fault.detail


def test_a_slightly_wrong_formula_is_no_loss_of_precision():
    x = torch.randn(2000, 2, generator=torch.Generator().manual_seed(1)) * 3
    fault = split.locate(nn.BatchNorm1d(2).requires_grad_(False), x, device="cpu")
    assert (fault.op, "precision" in fault.detail) == ("aten::native_batch_norm", False)
