"""The calls that `diagnose` makes, and making each of them, forward or backward."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from explore.cuda.captures import Anywhere
from explore.errors import one_line
from explore.measure import runtimes
from explore.results import Case
from explore.topics.rotary.judging import Arena, CallFailedError, attempt, exactly
from explore.topics.rotary.scaling import Scaling

_SHORT = 200  # a last position at which even bf16 shows a wrong frequency
# The largest sizes. Each is past the usual limits of a tile or a grid.
_PROMPT, _SEQUENCES, _HEADS = 4099, 259, 128
_PACKED = 259  # tokens, which fill more than one tile
_RAGGED_HEADS = 71  # Falcon's, which is no multiple of a tile
_NO_BACKWARD = re.compile("no autograd formula|(derivative|backward).* not (impl|support)", re.I)


class Probe(NamedTuple):
    """One call. `positions` is `[axes, batch, seq]`, where either of the first two may be 1."""

    name: str
    positions: Tensor
    batch: int
    heads: int
    strided: bool = False  # x is a view into a fused tensor of q, k and v
    varied: bool = False  # the size of x varies from head to head, over many doublings

    @property
    def length(self) -> int:
        return int(self.positions.max()) + 1


class Observation(NamedTuple):
    """One call. `x` and `y` are `[batch, seq, heads, head_dim]` in fp64; the call had `dtype`."""

    probe: Probe
    x: Tensor
    y: Tensor
    dtype: torch.dtype
    longest: int  # the greatest length of this call and of those before it


def make_probes(caller: "Caller", scaling: Scaling, context: int) -> list[Probe]:
    """Short calls, one on each side of the scaling's threshold, long calls, and short ones again.

    If the function takes an offset, each sequence's positions count up. Past the threshold the
    lengths never shrink, because transformers keeps its dynamic base until one falls below it.
    """
    batched, consecutive, random = caller.batched, caller.takes_offset, caller.random
    # Only the final call reaches the last position, where a table read one row too far raises.
    last, threshold = context - 2, scaling.threshold
    short = max(1, min(_SHORT, last // 2, (threshold or last) // 2))

    def up_to(end: int) -> Tensor:
        """Positions whose gaps grow slowly enough to count the whole turns within each."""
        if consecutive:
            return torch.arange(max(0, end - 39), end + 1)[None, None]
        steps = torch.arange(0, math.log2(max(end, 1)), 0.5, dtype=torch.float64)
        spread = (2 ** (steps + 0.3 * torch.rand(len(steps), generator=random))).long() | 1
        ascending = torch.cat([torch.arange(6), spread, torch.tensor([end])])
        return torch.tensor(sorted(set(ascending.clamp(max=end).tolist())))[None, None]

    def shuffled(positions: Tensor) -> Tensor:
        return positions[..., torch.randperm(positions.shape[-1], generator=random)]

    first = Probe("a short sequence", up_to(short), 1, 2)
    probes = [first]
    if batched and not consecutive:
        padding = torch.tensor([[1], [0], [3]])
        counted = (torch.arange(min(short, 8) + 1) - padding).clamp(min=0)
        probes.append(Probe("a batch padded on the left", counted[None], 3, 2))
    for length in (threshold, threshold + 1):
        if short < length - 1 < last:
            probes.append(Probe(f"a sequence of length {length:,}", up_to(length - 1), 1, 2))

    long = up_to(last)
    prompt = torch.arange(max(0, last + 1 - _PROMPT), last + 1)[None, None]
    prefill = Probe(f"{prompt.numel():,} consecutive tokens", prompt, 1, 1)
    if consecutive:
        several = Probe("several prompts and heads", prompt[..., -_PACKED:], 2, 2)
        probes += [prefill, several, Probe("a strided x", long, 2, 3, strided=True)]
    else:
        packed = torch.cat([torch.arange(_PACKED - 1) % min(97, last), torch.tensor([last])])
        probes += [
            Probe("a long sequence", long, 2, 3),
            Probe("shuffled positions and a strided x", shuffled(long), 1, 2, strided=True),
            prefill,
            Probe("packed sequences, whose positions start again", packed[None, None], 2, 2),
        ]
    probes += [
        Probe(f"one token of {_SEQUENCES} sequences", long[..., -1:], _SEQUENCES, 1),
        Probe(f"one token of {_HEADS} heads", long[..., -1:], 1, _HEADS),
        Probe("large and small values", long[..., -3:], 2, _RAGGED_HEADS, varied=True),
    ]
    if batched:
        ends = torch.tensor([[last // 3], [last], [last // 7]])
        chunks = ends.clamp(min=2) + torch.arange(-2, 1)
        many = torch.cat([ends, torch.randint(last, (_SEQUENCES - 3, 1), generator=random)])
        probes += [
            Probe("one token of each sequence, at different offsets", many[None], _SEQUENCES, 1),
            Probe("three tokens of each sequence, at different offsets", chunks[None], 3, 2),
        ]
    if axes := len(scaling.mrope_section):
        rows = [shuffled(long) for _ in range(axes * (2 if batched else 1))]
        patches = torch.cat(rows).view(axes, -1, long.numel())
        probes.append(Probe("the positions of image patches", patches, 2, 2))
    # The same shape as the first call at other positions, for tables that are cached by shape.
    moved = first._replace(name="a short sequence, moved by one", positions=first.positions + 1)
    again = first._replace(name="the short sequence again, after long ones")
    return [*probes, again, moved, Probe("the last position", up_to(context - 1), 1, 2)]


class NoGradientError(Exception):
    """The function has no backward pass. The message says how that showed."""


@dataclass
class Caller:
    """Calls `fn` in the form that it takes, and remembers what those calls have shown."""

    fn: Anywhere
    head_dim: int
    device: str
    batched: bool
    takes_offset: bool
    axes: int  # of M-RoPE, or 0
    longest: int = 0

    def begin(self, case: Case, dtype: torch.dtype, seed: int) -> None:
        """The calls that follow are this case's. `ran` says what ran them."""
        self.case, self.ran, self.dtype = case, case, dtype
        self.random = torch.Generator().manual_seed(seed)
        self.stray = ""  # a sentence on the first stray write

    def forward(self, probe: Probe) -> Observation:
        arena, x = self._draw(probe)
        arena.remember()
        original = x.clone()
        given, lead = (x.detach(), self._positions(probe)), self._call(probe, x)
        self.ran, returned = attempt(self.case, self.fn, *given, lead=lead)
        y = _as_tensor(returned, x, self.ran)
        if not isinstance(returned, Tensor):
            self.ran = self.ran.ran_on(runtimes.evidence_of(returned) or self.ran.evidence)
        self.longest = max(self.longest, probe.length)
        seen = Observation(probe, exactly(original), exactly(y), self.dtype, self.longest)
        if y.data_ptr() == x.data_ptr():
            x.copy_(original)  # so that whatever still differs is no output
        if not self.stray and (damage := arena.damage()):
            self.stray = f"With {probe.name}: It writes outside its output: {damage}."
        return seen

    @torch.inference_mode(False)
    @torch.enable_grad()
    def backward(self, earlier: Observation) -> tuple[Observation, Observation]:
        """An earlier call again, for an x that requires a gradient, and then its backward pass."""
        probe, dtype = earlier.probe, earlier.dtype
        leaf = earlier.x.to(self.device, dtype, copy=True)
        _, incoming = self._draw(probe)
        gradient_before = exactly(incoming)
        x = leaf.requires_grad_().clone()  # autograd lets nothing overwrite a leaf
        try:
            y = self.fn(x, self._positions(probe))
        except Exception as error:
            why = f"it raises for an x that requires a gradient ({one_line(error, 120)})"
            raise NoGradientError(why) from None
        if not (isinstance(y, Tensor) and y.requires_grad):
            raise NoGradientError("its output is not connected to x in autograd")
        after = exactly(_as_tensor(y, x, self.case))
        try:
            with self.fn.as_in_its_calls():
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

    def _draw(self, probe: Probe) -> tuple[Arena, Tensor]:
        fused = 3 if probe.strided else 1
        shape = (probe.batch, probe.positions.shape[-1], fused, probe.heads, self.head_dim)
        size = math.prod(shape)
        arena = Arena("x", size, min(size, 1 << 15), self.dtype, self.device, self.random)
        x = arena.data.view(shape)[:, :, fused // 2]
        if probe.varied:
            reach = 10 if self.dtype == torch.float16 else 24
            doublings = torch.randint(-reach, reach + 1, (*x.shape[:3], 1), generator=self.random)
            x *= doublings.float().exp2().to(x)
        return arena, x

    def _positions(self, probe: Probe) -> Tensor | int:
        positions = probe.positions.expand(self.axes or 1, probe.batch, -1)
        positions = positions if self.batched else positions[:, 0]
        positions = positions if self.axes else positions[0]
        if self.takes_offset:
            positions = positions[..., 0]
        if not positions.ndim:
            return int(positions)
        return positions.contiguous().to(self.device, copy=True)

    def _call(self, probe: Probe, x: Tensor) -> str:
        axes = f"on {self.axes} axes (for text alone, leave mrope_section out) "
        return (
            f"With {probe.name}, an x of {list(x.shape)} (the last is head_dim), and positions "
            f"{axes if self.axes else ''}up to {probe.length - 1:,} (set by context): "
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
