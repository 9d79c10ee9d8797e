"""The general linear group."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.triangular import solve_triangular
from riemtorch.optim.engine import Layout, Randomness, State
from riemtorch.optim.psgd.group import LieGroup, Settings, Step, register_group
from riemtorch.optim.psgd.symmetry import rotate_toward_symmetry


@register_group("dense")
class Dense(LieGroup):
    """One n×n matrix Q over all n entries. With E = (aa' - bb')·rate/(|a|² + |b|²):

    inverse_free:  a = Ph, b = v,      Q ← rotate(Q - E·Q), in O(n³)
    triangular:    a = Qh, b = Q'⁻¹v,  Q ← Q - triu(E)·Q,   in O(n²)

    Args:
        layout: The shape, dtype and sparsity of the arrays.
        settings: The user's options. It reads `update` and `max_dense_bytes`.

    Examples:
        >>> p = rt.optim.psgd.Preconditioner((2, 3), "dense")
        >>> p.state["q"].shape  # one matrix over all entries
        torch.Size([1, 6, 6])
    """

    flattens = True
    settings_used = ("update", "max_dense_bytes")

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        self.size = math.prod(layout.shape)
        needed = self.size**2 * layout.dtype.itemsize
        if needed > settings.max_dense_bytes:
            raise ValueError(
                f"a dense factor over {self.size:,} entries takes {needed:,} bytes ({needed / 2**30:.3g} GiB), "
                f"and max_dense_bytes is {settings.max_dense_bytes:,}: use preconditioner='kron' or 'lra', "
                "or raise the limit"
            )

    def initialize(self, like: Tensor, randomness: Randomness) -> State:
        return {"q": like.new_ones(len(like), self.size).diag_embed(), "bound": torch.zeros_like(like)}

    def apply(self, state: State, g: Tensor) -> Tensor:
        return (state["q"].mT @ (state["q"] @ g.reshape(len(g), -1, 1))).reshape(g.shape)

    def fit(self, state: State, v: Tensor, h: Tensor, step: Step) -> State:
        q, v, h = state["q"], v.reshape(len(v), -1, 1), h.reshape(len(h), -1, 1)
        triangular = self.settings.update == "triangular"
        a, b = (q @ h, solve_triangular(q.mT, v, upper=False)) if triangular else (self.apply(state, h), v)
        size, bound = step.size(state["bound"], (a * a + b * b).sum((1, 2)))
        size = size[:, None, None]
        if triangular:
            return {"q": q - size * (_upper_product(a, q) - _upper_product(b, q)), "bound": bound}
        q = torch.baddbmm(q, size * torch.cat([-a, b], 2), torch.cat([a, b], 2).mT @ q)
        return {"q": rotate_toward_symmetry(q, step.randomness), "bound": bound}


def _upper_product(a: Tensor, q: Tensor) -> Tensor:
    """triu(aa')·Q, whose row i is aᵢ times the sum of aⱼ·Qⱼ over j ≥ i."""
    return a * (a * q).flip(1).cumsum(1).flip(1)
