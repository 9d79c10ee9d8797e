"""Shampoo."""

from riemtorch.optim.shampoo.optimizer import Shampoo

__all__ = ["Shampoo"]
