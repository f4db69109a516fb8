"""How much KL divergence each layer's casts cause, estimated from one backward pass.

To second order, a small error e in a value adds ½ (g e)² to the divergence. g is the gradient of
the log-probability of tokens that are drawn from the model's own predictions, which makes g² the
Fisher information. Rounding errors are taken to be independent of each other, so their terms add.
Measuring each layer alone would instead take a forward pass for each.
"""

from collections import defaultdict

import torch
from torch import Tensor

from explore.topics.fp8.model.recipes import Cast, ModelRecipe
from explore.topics.fp8.model.simulation import Casts, Network, Site


class Sensitivity(Casts):
    """Runs the model without casts. `kl` has each layer's divergence, summed over the tokens."""

    def __init__(self, network: Network, recipe: ModelRecipe, seed: int) -> None:
        super().__init__(network, recipe)
        self.kl: dict[str, float] = defaultdict(float)
        self._random = torch.Generator().manual_seed(seed)
        self._inputs: list[Tensor] = []

    def add(self, ids: Tensor) -> None:
        with torch.enable_grad():
            logits = self.logits(ids)
        probabilities = logits.detach().float().softmax(-1)
        chance = torch.rand(
            len(logits), 1, generator=self._random, device="cpu", dtype=torch.float32
        )
        drawn = torch.searchsorted(probabilities.cumsum(-1), chance.to(logits.device))
        drawn = drawn.clamp_(max=logits.shape[1] - 1)
        gradient = probabilities.scatter_add_(1, drawn, -probabilities.new_ones(drawn.shape))
        # Only the hooks' side effects are wanted. `grad` leaves the parameters' gradients alone.
        inputs, self._inputs = self._inputs, []
        torch.autograd.grad(logits, inputs, gradient.to(logits.dtype), allow_unused=True)

    def linear(self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = self._watched((layer, "activations"), x, self.recipe.activations)
        y, inputs = torch.nn.functional.linear(x, weight, bias), x.detach()
        if cast := self.recipe.weights:
            site = (layer, "weights")
            y.register_hook(lambda g: self._count(site, weight, cast, g.float().T @ inputs.float()))
        return y

    def cached(self, site: Site, x: Tensor) -> Tensor:
        return self._watched(site, x, self.recipe.kv)

    def _watched(self, site: Site, x: Tensor, cast: Cast | None) -> Tensor:
        """x with a gradient of its own, apart from that of other layers which read it."""
        values = x.detach()
        # Asking for the gradient of this zero makes autograd reach x, without keeping x's.
        self._inputs.append(zero := x.new_zeros((), requires_grad=True))
        watched = x + zero
        if cast:
            watched.register_hook(lambda g: self._count(site, values, cast, g))
        return watched

    def _count(self, site: Site, x: Tensor, cast: Cast, gradient: Tensor) -> None:
        effect = self.rounded(site, x, cast).sub_(x).mul_(gradient)
        self.kl[site[0]] += float(effect.square_().sum()) / 2
