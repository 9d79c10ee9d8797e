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
    """P = Q'Q for real arrays of one shape, with Q in the Lie group named `preconditioner`.

    Fitted on pairs (v, Hv) with v standard normal, P approaches |H|⁻¹. Whitening samples g, it
    approaches E[gg']^(-1/2). `settings` are the fields of `Settings`; the rest are as for `PSGD`.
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
        for complaint in unused_settings(self._options).values():
            raise ValueError(complaint)
        self.group = make_group(Layout(self.shape, self._like.dtype), self._options)
        self.state = learning.initialize(self.group, self._like, self._options, Randomness(seed))
        self.steps = 0

    def fit(self, v: Tensor, h: Tensor, lr: float = 0.1) -> None:
        """Take one step toward P·E[hh']·P = E[vv']. If pairs are noisy, let `lr` fall over time."""
        self._fit(self._checked("v", v), h, lr)

    def whiten(self, g: Tensor, lr: float = 0.1) -> None:
        """Take one step toward P·E[gg']·P = I."""
        self._fit(None, g, lr)

    @torch.no_grad()
    def apply(self, g: Tensor) -> Tensor:
        """P·g."""
        return learning.apply(self.group, self.state, self._checked("g", g))[0]

    def matrix(self) -> Tensor:
        """P as an n×n matrix over the flattened array, for looking at small ones."""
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
