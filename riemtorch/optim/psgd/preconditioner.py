"""A preconditioner learned by itself, outside an optimizer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.optim.engine import Clock, Layout, Randomness
from riemtorch.optim.engine.options import check_values, whole_number
from riemtorch.optim.psgd import learning
from riemtorch.optim.psgd.group import Settings, make_group, unused_settings


class Preconditioner:
    """A preconditioner P = Q'Q for real arrays of one shape, learned outside an optimizer.

    Fitted on pairs (v, Hv) with v standard normal, P approaches |H|⁻¹. Fitted to whiten samples g, it
    approaches E[gg']^(-1/2).

    Args:
        shape: The shape of the arrays that P acts on.
        preconditioner: The Lie group of Q: "kron", "diag", "dense", "lra", "xmat" or a registered name.
        initial_scale: Q starts as this times the identity. By default the first nonzero h decides.
        damping: Noise of this size is added to h, which keeps P below about 1/damping.
        bound_decay: How slowly a fit's step size recovers from an outlier.
        seed: With the number of fits, it determines all random numbers.
        dtype: float32 or float64; by default torch's.
        device: Where Q is kept.
        **settings: The fields of `Settings`.

    Examples:
        >>> hessian = torch.tensor([[2.0, 1.0], [1.0, 1.0]])
        >>> p = rt.optim.psgd.Preconditioner(2, "dense")
        >>> for v in torch.randn(200, 2):
        ...     p.fit(v, hessian @ v, lr=0.5)
        >>> torch.allclose(p.matrix(), hessian.inverse(), atol=0.01)
        True
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        preconditioner: str = "kron",
        *,
        initial_scale: float | None = None,
        damping: float = 1e-9,
        bound_decay: float = 0.9,
        seed: int = 0,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        **settings: Any,
    ) -> None:
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self._like = torch.empty(1, dtype=dtype, device=device)
        if self._like.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"a Preconditioner's dtype must be float32 or float64; got {self._like.dtype}")
        self._options: dict[str, Any] = Settings(**settings)._asdict() | {
            "preconditioner": preconditioner,
            "initial_scale": initial_scale,
            "damping": damping,
            "bound_decay": bound_decay,
            "seed": seed,
        }
        self._checked_options(0.0)
        for message in unused_settings(self._options).values():
            raise ValueError(message)
        self.group = make_group(Layout(self.shape, self._like.dtype), self._options)
        self.state = learning.initialize(self.group, self._like, self._options, Randomness(seed))
        self.steps = 0

    def fit(self, v: Tensor, h: Tensor, lr: float = 0.1) -> None:
        """Take one step toward P·E[hh']·P = E[vv'].

        Args:
            v: A random array of the preconditioner's shape.
            h: The Hessian's product with v.
            lr: The share of Q's error that the step removes at most. If pairs are noisy, let it fall over time.
        """
        self._fit(self._checked("v", v), h, lr)

    def whiten(self, g: Tensor, lr: float = 0.1) -> None:
        """Take one step toward P·E[gg']·P = I for the sample g, with `lr` as in `fit`."""
        self._fit(None, g, lr)

    @torch.no_grad()
    def apply(self, g: Tensor) -> Tensor:
        """Return P·g."""
        return learning.apply(self.group, self.state, self._checked("g", g))[0]

    def matrix(self) -> Tensor:
        """Return P as an n×n matrix over the flattened array, for looking at small ones."""
        identity = self._like.new_ones(math.prod(self.shape)).diag()
        return torch.stack([self.apply(column.view(self.shape)).flatten() for column in identity], 1)

    @torch.no_grad()
    def _fit(self, v: Tensor | None, h: Tensor, lr: float) -> None:
        options, randomness = self._checked_options(lr), Randomness(self._options["seed"], self.steps)
        clock = Clock(self.steps + 1, False, 0.0)
        self.state = learning.fit(
            self.group, self.state, v, self._checked("h", h), options, clock, randomness
        )
        self.steps += 1

    def _checked_options(self, lr: float) -> dict[str, Any]:
        options = self._options | {"preconditioner_lr": lr}
        check_values(options, learning.LEARNING_CHECKS | {"seed": whole_number(0)}, "Preconditioner")
        return options

    def _checked(self, name: str, array: Tensor) -> Tensor:
        if array.shape != self.shape or array.dtype != self._like.dtype:
            raise ValueError(
                f"{name} must be {self._like.dtype} of shape {self.shape}, as given to the Preconditioner; "
                f"got {array.dtype} of shape {tuple(array.shape)}"
            )
        return array[None]
