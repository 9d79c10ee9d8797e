"""Kronecker-factored approximate curvature."""

from riemtorch.optim.kfac.optimizer import KFAC

__all__ = ["KFAC"]
