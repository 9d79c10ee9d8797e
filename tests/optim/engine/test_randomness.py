"""An optimizer's random numbers are normal, and the same on every device."""

import pytest
import torch
from scipy import special, stats
from torch import nn

import riemtorch as rt
from riemtorch.optim.engine import Randomness
from riemtorch.optim.engine.step import randomness
from tests.support.catalogue import assert_close, step_with
from tests.support.simulation import APPLE, accelerator

MANY = 2**20 + 3


def splitmix64(seed, index):
    z = (seed + index * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def test_hashed_numbers_are_the_quantiles_of_splitmix64():
    found = randomness._hashed_normal(1234567, torch.empty(70_000, dtype=torch.float64))
    for index in (0, 1, 2**16, 69_999):
        share = (splitmix64(1234567, index + 1) / 2**64 + 0.5) % 1
        assert found[index].item() == pytest.approx(special.ndtri(share), abs=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_many_numbers_are_normal_and_independent(dtype):
    stream = Randomness(3)
    first, second = (stream.normal(torch.empty(0, dtype=dtype), (MANY,)) for _ in range(2))
    first, second = (z.real * 2**0.5 if z.is_complex() else z for z in (first, second))
    assert stats.kstest(first.numpy(), "norm").pvalue > 1e-3
    for other in (second, first.roll(1), first.roll(2**16)):
        assert abs((first * other).mean()) < 4 / MANY**0.5


@pytest.mark.parametrize("count", [7, MANY])
def test_numbers_agree_with_the_cpus(count, device):
    found, expected = (Randomness(5).normal(torch.empty(count, device=where)) for where in (device, "cpu"))
    assert_close(found.cpu(), expected, 1e-5)


def test_psgd_steps_alike_on_an_accelerator_where_the_cpu_splits_a_bucket(monkeypatch):
    monkeypatch.setattr(type(rt.optim.PSGD.rule), "stack_size", 200)
    starts, gradients = torch.randn(5, 6, 4), torch.randn(3, 5, 6, 4)

    def trained(device):
        params = [nn.Parameter(start.to(device, copy=True)) for start in starts]
        optimizer = rt.optim.PSGD(params, lr=0.1)
        for step in gradients:
            step_with(optimizer, params, step.to(device))
        return [param.detach().cpu() for param in params]

    with accelerator():
        found = trained(APPLE)
    assert_close(found, trained("cpu"), 1e-5)
