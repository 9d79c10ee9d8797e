"""These tests run in Triton's interpreter under `make test-gpu-kernels`, and on a GPU where there is one."""

import pytest
import torch

from riemtorch.kernels.triton import runs_on

DEVICES = [pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available()
DEVICES = ["cpu"] if runs_on(torch.device("cpu")) else DEVICES
collect_ignore_glob = [] if DEVICES else ["test_*.py"]


@pytest.fixture(params=DEVICES, autouse=True)
def device(request):
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def launches(monkeypatch):
    """The grid of each launch of the step's kernel, the self-tests' aside."""
    from riemtorch.kernels.triton.job import update
    from riemtorch.optim.engine.backends import triton

    grids, run, compare = [], update.run, triton.compare_with_stacked

    def self_test(*arguments):
        before = len(grids)
        try:
            compare(*arguments)
        finally:
            del grids[before:]

    monkeypatch.setattr(
        update, "run", lambda *args, **named: grids.append(named["grid"]) or run(*args, **named)
    )
    monkeypatch.setattr(triton, "compare_with_stacked", self_test)
    return grids
