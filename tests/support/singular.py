"""Matrices that are singular although they can be factorised."""

import torch

import riemtorch as rt


def singular_by_luck(count, size, dtype=torch.float32):
    """Covariances that lack a rank, and which pass Cholesky all the same."""
    signal = torch.randn(count, size, 100, dtype=dtype)
    signal -= signal.mean(1, keepdim=True)
    covariances = rt.linalg.sym(signal @ signal.mT / 100)
    lucky = covariances[torch.linalg.cholesky_ex(covariances).info == 0]
    assert len(lucky) > count / 5
    return lucky
