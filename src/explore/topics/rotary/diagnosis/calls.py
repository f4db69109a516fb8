"""Calling the function under diagnosis with a probe, forward or backward."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explore.cuda.captures import Anywhere
from explore.errors import one_line
from explore.measure import runtimes
from explore.results import Case
from explore.topics.rotary.diagnosis.probes import Probe
from explore.topics.rotary.diagnosis.reference import Observation
from explore.topics.rotary.guard_regions import Arena
from explore.topics.rotary.kernel_faults import exactly
from explore.topics.rotary.user_calls import CallFailedError, attempt

_NO_BACKWARD = re.compile("no autograd formula|(derivative|backward).* not (impl|support)", re.I)


class NoGradientError(Exception):
    """The function has no backward pass. The message says how that showed."""


@dataclass
class Caller:
    """Calls `fn` in the form that it takes, and remembers the greatest length so far."""

    fn: Callable[..., Any]
    case: Case
    head_dim: int
    device: str
    batched: bool
    takes_offset: bool
    axes: int  # of M-RoPE, or 0
    longest: int = 0

    def __post_init__(self) -> None:
        self.call = Anywhere(self.fn)

    def forward(
        self, probe: Probe, dtype: torch.dtype, random: torch.Generator
    ) -> tuple[Observation, Case, str]:
        """What it computed, the case with what ran it, and a sentence on any stray write."""
        arena, x = self._draw(probe, dtype, random)
        arena.remember()
        original = x.clone()
        given, lead = (x.detach(), self._positions(probe)), self._call(probe, x)
        ran, returned = attempt(self.case, self.call, *given, lead=lead)
        y = _as_tensor(returned, x, ran)
        if not isinstance(returned, Tensor):
            ran = ran.ran_on(runtimes.evidence_of(returned) or ran.evidence)
        self.longest = max(self.longest, probe.length)
        seen = Observation(probe, exactly(original), exactly(y), dtype, self.longest)
        if y.data_ptr() == x.data_ptr():
            x.copy_(original)  # so that whatever still differs is no output
        damage = arena.damage()
        return (
            seen,
            ran,
            f"With {probe.name}: It writes outside its output: {damage}." if damage else "",
        )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def backward(
        self, earlier: Observation, random: torch.Generator
    ) -> tuple[Observation, Observation]:
        """An earlier call again, for an x that requires a gradient, and then its backward pass."""
        probe, dtype = earlier.probe, earlier.dtype
        leaf = earlier.x.to(self.device, dtype, copy=True)
        _, incoming = self._draw(probe, dtype, random)
        gradient_before = exactly(incoming)
        x = leaf.requires_grad_().clone()  # autograd lets nothing overwrite a leaf
        try:
            y = self.call(x, self._positions(probe))
        except Exception as error:
            why = f"it raises for an x that requires a gradient ({one_line(error, 120)})"
            raise NoGradientError(why) from None
        if not (isinstance(y, Tensor) and y.requires_grad):
            raise NoGradientError("its output is not connected to x in autograd")
        after = exactly(_as_tensor(y, x, self.case))
        try:
            with self.call.as_in_its_calls():
                (gradient,) = torch.autograd.grad(y, leaf, incoming, materialize_grads=True)
        except Exception as error:
            if isinstance(error, NotImplementedError) or _NO_BACKWARD.search(str(error)):
                raise NoGradientError(f"it has none ({one_line(error, 120)})") from None
            lead = f"Its backward pass raises. {self._call(probe, x)}"
            raise CallFailedError(self.case.failed(error, lead)) from None
        is_custom = isinstance(y.grad_fn, torch.autograd.function.BackwardCFunction)
        in_place = y.data_ptr() == x.data_ptr()
        if in_place and not is_custom and torch.equal(exactly(gradient), gradient_before):
            raise NoGradientError(
                "it overwrites x unseen by autograd, so training would get an unrotated gradient"
            )
        return (
            Observation(probe, earlier.x, after, dtype, self.longest),
            Observation(probe, gradient_before, exactly(gradient), dtype, self.longest),
        )

    def _draw(
        self, probe: Probe, dtype: torch.dtype, random: torch.Generator
    ) -> tuple[Arena, Tensor]:
        fused = 3 if probe.strided else 1
        shape = (probe.batch, probe.positions.shape[-1], fused, probe.heads, self.head_dim)
        size = math.prod(shape)
        arena = Arena("x", size, min(size, 1 << 15), dtype, self.device, random)
        x = arena.data.view(shape)[:, :, fused // 2]
        if probe.varied:
            reach = 10 if dtype == torch.float16 else 24
            doublings = torch.randint(-reach, reach + 1, (*x.shape[:3], 1), generator=random)
            x *= doublings.float().exp2().to(x)
        return arena, x

    def _positions(self, probe: Probe) -> Tensor | int:
        positions = probe.positions.expand(self.axes or 1, probe.batch, -1)
        positions = positions if self.batched else positions[:, 0]
        positions = positions if self.axes else positions[0]
        if self.takes_offset:
            positions = positions[..., 0]
        return (
            positions.contiguous().to(self.device, copy=True) if positions.ndim else int(positions)
        )

    def _call(self, probe: Probe, x: Tensor) -> str:
        axes = (
            f"on {self.axes} axes (for text alone, leave mrope_section out) " if self.axes else ""
        )
        return (
            f"With {probe.name}, an x of {list(x.shape)} (the last is head_dim), and positions "
            f"{axes}up to {probe.length - 1:,} (set by context): "
        )


def _as_tensor(y: Any, x: Tensor, case: Case) -> Tensor:
    """What the function returned, which may be an array of NumPy or JAX."""
    if not isinstance(y, Tensor) and hasattr(y, "__array__"):
        array = np.asarray(y)
        if not array.flags.writeable or array.dtype.name == "bfloat16":  # torch takes neither
            array = array.astype(np.promote_types(array.dtype, np.float32))
        y = torch.from_numpy(array)
    if not isinstance(y, Tensor):
        problem = f"It returns {type(y).__name__}. It must return the rotated x, even if in place."
    elif y.shape != x.shape:
        problem = f"It returns the shape {list(y.shape)} for an x of {list(x.shape)}."
    elif not y.is_floating_point():
        problem = f"It returns {y.dtype} for an x of {x.dtype}."
    else:
        return y
    raise CallFailedError(case.result("wrong", problem, cause="unknown"))
