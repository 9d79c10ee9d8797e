"""Whole jobs through the Triton back end, on each device, beside the CPU's kernels."""

import numpy as np
import torch

import riemtorch as rt
from riemtorch import embed
from riemtorch.embed.fitting.rank.autograd import AutogradLoss
from riemtorch.embed.fitting.rank.coordinates import COORDINATES
from riemtorch.embed.io.datasets import dataset_path
from riemtorch.optim.engine import RuleOptimizer
from riemtorch.optim.engine.backends.cpu import CpuBackend
from tests.support.catalogue import assert_close


def test_pca_on_stiefel_finds_the_leading_eigenvectors(launches):
    basis = torch.linalg.qr(torch.randn(12, 12)).Q
    covariance = basis * torch.tensor([3.0, 2.5, 2.0, *[0.5] * 9]) @ basis.T
    start = rt.EuclideanStiefel().random(12, 3).detach().contiguous()

    def solve(covariance, backends=RuleOptimizer.backends):
        x = rt.ManifoldParameter(start.to(covariance.device, copy=True), rt.EuclideanStiefel())
        optimizer = rt.optim.RiemannianAdam([x], lr=0.3, betas=(0.3, 0.999))
        optimizer.backends = backends
        for _ in range(40):
            optimizer.zero_grad()
            (-(x * (covariance @ x)).sum()).backward()
            optimizer.step()
        return x.detach().cpu()

    x, leading = solve(covariance), torch.linalg.eigh(covariance.cpu()).eigenvectors[:, -3:]
    assert len(launches) == 40
    assert_close(x @ x.T, leading @ leading.T, 1e-4)
    assert_close(x, solve(covariance.cpu(), [CpuBackend()]), 1e-4)


def test_a_short_embedding_of_the_mammals(launches, device, monkeypatch):
    def points(device, epochs=1):
        with torch.device("cpu"):
            return embed.train(dataset_path("mammals"), 5, epochs=epochs, device=device).points

    found = points(device)
    assert launches
    monkeypatch.setattr(RuleOptimizer, "backends", [CpuBackend()])
    if device != "cpu":  # the CPU's own loss draws other negatives
        monkeypatch.setattr(
            "riemtorch.embed.fitting.rank.fit.FusedLoss",
            lambda *args: AutogradLoss(COORDINATES["lorentz"], *args),
        )
    np.testing.assert_allclose(found, points("cpu"), rtol=1e-6, atol=1e-8)
    assert not np.allclose(found, points("cpu", epochs=0), rtol=1e-2)
