"""The fused kernels against the torch path, which defines the result."""

import os
from functools import partial

import pytest
import torch

import riemtorch as rt
from riemtorch.kernels.cpu import threads
from tests.support.catalogue import (
    Space,
    assert_close,
    at_radius_8,
    each,
    sparse_rows,
    step_with,
)
from tests.support.kernel_steps import RULES, both
from tests.support.processes import run_script

every_kernel_manifold = each(
    "manifold",
    {
        "flat": rt.Euclidean(1),
        "sphere": rt.Sphere(),
        "ball": rt.PoincareBall(0.7),
        "lorentz": rt.Lorentz(1.5),
    },
)


def dense_and_sparse(param):
    rows = torch.randint(len(param), (len(param),))
    scattered = sparse_rows(rows, torch.randn_like(param), param.shape)
    return [torch.randn_like(param), scattered, torch.randn_like(param) / 10, scattered]


@every_kernel_manifold
@each("make", RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_kernel(manifold, make, dtype):
    param = Space(manifold, (4,)).parameter(37, 2, dtype=dtype)
    param.data[0] = manifold.origin(4, dtype=dtype)
    assert_close(*both(make, param, dense_and_sparse(param)), 300 * torch.finfo(dtype).eps)


@every_kernel_manifold
@pytest.mark.parametrize(
    "shape", [(1, 2), (5000, 8), (1001, 9), (300, 16), (300, 17), (40, 131), (3, 20001)], ids=str
)
def test_widths_around_a_register_and_many_chunks(manifold, shape):
    param = Space(manifold, shape[1:]).parameter(shape[0])
    assert_close(*both(RULES["adam"], param, dense_and_sparse(param)), 1e-10)


@each("manifold", {"ball": rt.PoincareBall(), "lorentz": rt.Lorentz()})
def test_float32_far_from_the_origin(manifold):
    """At radius 8 a coordinate's rounding is a distance of 1e-4; the kernel stays within a few of those."""
    param, wide, gradients = at_radius_8(manifold)
    narrow, _ = both(RULES["amsgrad"], param, gradients)
    _, exact = both(RULES["amsgrad"], wide, [gradient.double() for gradient in gradients])
    assert manifold.dist(narrow["point"].double(), exact["point"]).max() < 2e-3


@pytest.mark.parametrize(
    ("manifold", "scale"),
    [
        (rt.Sphere(), 1e3),
        (rt.Sphere(), 1e30),
        (rt.PoincareBall(), 1e3),
        (rt.PoincareBall(), 1e30),
        (rt.Lorentz(), 100),
    ],
    ids=str,
)
def test_long_steps(manifold, scale):
    param = Space(manifold, (4,)).parameter(20, dtype=torch.float32)
    fused, reference = both(
        partial(rt.optim.RiemannianSGD, lr=0.01 * scale), param, [torch.randn_like(param)]
    )
    manifold.assert_check_point_on_manifold(fused["point"])
    assert_close(fused, reference, 1e-4)


@every_kernel_manifold
@pytest.mark.filterwarnings("ignore:.*points skipped")
def test_a_nan_holds_back_its_own_row(manifold):
    param = Space(manifold, (4,)).parameter(40)
    gradient = torch.randn_like(param)
    gradient[3] = torch.nan
    fused, reference = both(RULES["adam"], param, [gradient])
    assert (fused["point"] == param).all(1).nonzero().tolist() == [[3]]
    assert_close(fused, reference)


@every_kernel_manifold
def test_nothing_is_written_beside_the_parameter(manifold):
    storage = Space(manifold, (3,)).random(21)
    before, param = storage.clone(), rt.ManifoldParameter(storage[1:-1], manifold)
    step_with(RULES["adam"]([param], fused=True), [param], [torch.randn_like(param)])
    assert (storage != before).any(1).tolist() == [False] + [True] * 19 + [False]


def test_the_result_does_not_depend_on_the_threads(monkeypatch):
    param = Space(rt.Lorentz(1.5), (4,)).parameter(30_000)
    gradients, original = dense_and_sparse(param), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = both(RULES["adam"], param, gradients)[0]
        torch.set_num_threads(3)
        assert_close(both(RULES["adam"], param, gradients)[0], alone, 0)
        monkeypatch.setattr(threads, "_openmp", None)
        monkeypatch.setattr(threads, "_CHUNKS_FOR_OWN_THREADS", 2)
        assert_close(both(RULES["adam"], param, gradients)[0], alone, 0)
    finally:
        torch.set_num_threads(original)


def test_kernels_are_the_default_and_never_serve_a_subclass(monkeypatch):
    class Slow(rt.Sphere):
        pass

    calls = []
    monkeypatch.setattr(threads, "run", lambda *arguments: calls.append(arguments))
    for manifold, expected in ((rt.Sphere(), 1), (Slow(), 1)):
        param = Space(manifold, (4,)).parameter(2)
        step_with(rt.optim.RiemannianAdam([param]), [param], [torch.randn_like(param)])
        assert len(calls) == expected


SCRIPT = """
import os, torch, riemtorch as rt

torch.set_num_threads(2)

def difference():
    start, gradient = rt.Lorentz().random(9000, 11), torch.randn(9000, 11)
    params = [rt.ManifoldParameter(start.clone(), rt.Lorentz()) for _ in range(2)]
    for param, fused in zip(params, (True, False)):
        param.grad = gradient
        rt.optim.RiemannianAdam([param], fused=fused).step()
    return (params[0] - params[1]).abs().max()

assert difference() < 1e-5
"""
FORK = """
param = rt.ManifoldParameter(rt.Lorentz().random(9000, 11))
param.grad, optimizer = torch.randn(9000, 11), rt.optim.RiemannianAdam([param])
optimizer.step()
if os.fork() == 0:
    import signal
    signal.alarm(60)
    optimizer.step()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    ("environment", "more"),
    [
        pytest.param(
            {}, FORK, id="forked", marks=pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
        ),
        pytest.param(
            {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
            "",
            id="narrow-registers",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"},
            "",
            id="nowhere-to-cache",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_in_another_process(environment, more):
    run_script(SCRIPT + more, **environment)
