"""The CPU kernel of SOAP's step against the torch operations that define it."""

import copy
import math

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.optim import SOAP
from tests.support.catalogue import Operations, assert_close, each, state_tensors, step_with

# No axis is longer than the others together, so the statistics have full rank and their eigenvectors are unique.
SHAPES = [(), (1,), (7,), (5, 5), (6, 1, 6), (5, 4, 3, 3), (3, 4, 5), (1, 9), (37, 8, 9), (9, 70, 17)]
OPTIONS = {
    "defaults": {},
    "ascending": {"maximize": True, "weight_decay": 0.3, "betas": (0.5, 0.9), "eps": 0.01},
    "coupled": {"maximize": True, "weight_decay": 0.3, "decoupled_weight_decay": False},
    "partly-rotated": {"max_dense_size": 8, "statistics_beta": 0.7},
    "merged": {"merge_size": 6, "betas": (0.0, 0.0), "eps": 0.1},
}


def both(options, gradients, shapes=SHAPES, dtype=torch.float64):
    """The parameters and the state that the kernel and torch's operations arrive at."""
    results = []
    for fused in (True, False):
        torch.manual_seed(1)
        params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
        optimizer = SOAP(params, 0.05, fused=fused, **{"precondition_frequency": 3} | options)
        for own in gradients:
            step_with(optimizer, params, own)
        results.append((params, [state_tensors(optimizer, param) for param in params]))
    return results


@each("options", OPTIONS)
def test_the_kernel_takes_the_steps_of_torch_operations(options):
    gradients = [[torch.randn(shape).double() for shape in SHAPES] for _ in range(8)]
    for own in gradients:
        own[3] = own[3].T
    gradients[2][5] = None
    torch.testing.assert_close(*both(options, gradients), rtol=0, atol=1e-9)


@pytest.mark.parametrize("shape", [(3, 50), (150, 33), (300, 5), (20, 7, 3, 3)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
def test_either_goes_on_from_a_checkpoint_of_the_other(shape, dtype, tolerance):
    param = nn.Parameter(torch.zeros(shape, dtype=dtype))
    optimizer = SOAP(
        [param], 0.05, statistics_beta=0.99, precondition_frequency=3, fused=dtype is torch.float32
    )
    for gradient in torch.randn(26, *shape, dtype=dtype):
        step_with(optimizer, [param], [gradient])
    twin = nn.Parameter(param.detach().clone())
    other, saved = SOAP([twin]), copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["fused"] = dtype is torch.float64
    other.load_state_dict(saved)
    for gradient in torch.randn(4, *shape, dtype=dtype):
        step_with(optimizer, [param], [gradient])
        step_with(other, [twin], [gradient])
    assert_close(twin, param, tolerance)


@each(
    "scales",
    {
        "rank-one": torch.eye(70)[0],
        "graded": torch.logspace(0, -30, 70),
        "denormal": torch.full([70], 1e-21),
        "huge": torch.logspace(17, 0, 70),
        "overflowing": torch.full([70], 1e19),
    },
)
def test_bases_stay_orthonormal_whatever_the_statistics(scales):
    param = nn.Parameter(torch.zeros(70, 40))
    optimizer = SOAP([param], precondition_frequency=1, fused=True)
    for _ in range(4):
        step_with(optimizer, [param], [scales[:, None] * torch.randn(70, 40)])
    for name in ("basis0", "basis1"):
        basis = optimizer.state[param][name]
        torch.testing.assert_close(basis @ basis.T, torch.eye(len(basis)), rtol=0, atol=5e-6)
    assert param.isfinite().all()
    assert not param[scales == 0].any()


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("step", [0, 2])
def test_a_fault_spreads_as_in_torch_but_spares_the_bases(fault, step):
    shapes = [(4, 4), (4,), (9, 3)]
    gradients = [[torch.randn(shape).double() for shape in shapes] for _ in range(5)]
    for gradient in gradients[step]:
        gradient[1] = fault
    (found, states), (expected, _) = both({"max_dense_size": 8}, gradients, shapes)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert_close(states[0]["basis0"] @ states[0]["basis0"].T, torch.eye(4).double())


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="the kernel is not the default"
)
def test_the_default_step_is_the_kernels_and_does_not_depend_on_the_threads():
    params = [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    optimizer, threads = SOAP(params, precondition_frequency=2), torch.get_num_threads()
    step_with(optimizer, params, list(map(torch.randn_like, params)))
    gradients, results = [list(map(torch.randn_like, params)) for _ in range(3)], []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            twins, twin = copy.deepcopy((params, optimizer))
            for own in gradients:
                step_with(twin, twins, own)
            with Operations() as operations:
                twin.step()
            assert not [name for name in operations.names if "record_function" not in name]
            results.append(twins)
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@each(
    "param,options",
    {
        "manifold": (rt.ManifoldParameter(rt.Sphere().random(3)), {}),
        "euclidean": (rt.ManifoldParameter(torch.ones(3, 3), manifold=rt.Euclidean(1)), {}),
        "half": (nn.Parameter(torch.ones(3).bfloat16()), {}),
        "skipping": (nn.Parameter(torch.ones(3)), {"nonfinite": "skip"}),
    },
)
def test_insisting_on_the_kernel_raises_where_there_is_none(param, options):
    with pytest.raises(ValueError, match="fused=True"):
        step_with(SOAP([param], fused=True, **options), [param], [torch.ones_like(param)])
