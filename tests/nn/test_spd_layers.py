import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

import riemtorch as rt
from riemtorch.nn import BiMap, LogEig, ReEig
from tests.support.catalogue import Operations, assert_close, each

pytestmark = pytest.mark.usefixtures("in_float64")
SPD = rt.SymmetricPositiveDefinite()
LAYERS = {
    "bimap": lambda: BiMap(4, 3, channels=2),
    "reeig": lambda: ReEig(0.7),
    "reeig-idle": ReEig,
    "logeig": LogEig,
    "logeig-flat": lambda: LogEig(flatten=True),
}
every_layer = each("make", LAYERS)


def with_eigenvalues(*values):
    q = rt.Stiefel().random(3, 2, len(values), len(values)).detach()
    return rt.linalg.sym(q * torch.tensor(values) @ q.mT)


def test_against_the_formulas_of_huang_and_van_gool():
    x, layer = SPD.random(3, 2, 5, 5).detach(), BiMap(5, 3, channels=2)
    weight = layer.weight.detach()
    assert_close(weight.mT @ weight, torch.eye(3).expand(2, 3, 3))
    assert_close(layer(x), torch.einsum("cia,ncij,cjb->ncab", weight, x, weight))
    assert_close(layer(x[:, :1]), layer(x[:, :1].expand_as(x)))
    assert BiMap(5, 2)(x[0, 0]).shape == (2, 2)
    for signed in (x, x - torch.eye(5), torch.cat([x + torch.eye(5), x])):
        values, vectors = np.linalg.eigh(signed.numpy())
        expected = vectors * np.maximum(values, 0.8)[..., None, :] @ vectors.swapaxes(-1, -2)
        assert_close(ReEig(0.8)(signed), torch.tensor(expected))
    assert_close(torch.tensor(scipy.linalg.expm(LogEig()(x).numpy())), x)


def test_flattening_keeps_log_euclidean_distances():
    x = SPD.random(6, 4, 4).detach()
    flat = LogEig(flatten=True)(x)
    assert flat.shape == (6, 10)
    assert_close((flat[:3] - flat[3:]).norm(dim=-1), rt.SymmetricPositiveDefinite("LEM").dist(x[:3], x[3:]))


@every_layer
@pytest.mark.parametrize("values", [(0.2, 0.5, 1.0, 3.0), (0.3, 0.3, 2.0, 2.0), (1.0,) * 4], ids=str)
def test_first_and_second_derivatives_also_at_repeated_eigenvalues(make, values):
    layer = make()
    params = dict(layer.named_parameters())
    inputs = [tensor.detach().requires_grad_() for tensor in (with_eigenvalues(*values), *params.values())]

    def call(x, *weights):
        return torch.func.functional_call(layer, dict(zip(params, weights, strict=True)), x)

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_the_gradient_of_a_log_determinant_in_float32_at_nearly_equal_eigenvalues():
    x = with_eigenvalues(1e-3, 1e-3, 0.1, 0.1000001).float().requires_grad_()
    (gradient,) = torch.autograd.grad(rt.linalg.trace(LogEig()(ReEig()(x))).sum(), x)
    assert_close(gradient.double() / 1e3, x.double().inverse() / 1e3, 1e-4)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_and_autocast(make, dtype):
    layer, x = make().float(), with_eigenvalues(0.2, 0.5, 1.0, 3.0).to(dtype).requires_grad_()
    exact = layer(x.float())
    with torch.autocast("cpu", dtype):
        assert torch.equal(layer(x), exact)
    y = layer.to(dtype)(x)
    assert y.dtype == dtype
    assert_close(y.float(), exact, 4 * torch.finfo(dtype).eps)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_singular_matrices_become_points_and_have_finite_logarithms(dtype):
    x = with_eigenvalues(0.0, 0.0, 0.0, 1e4).to(dtype)
    y = ReEig(1e-14)(x)
    assert SPD.check_point_on_manifold(y)
    assert SPD.check_point_on_manifold(BiMap(4, 3, dtype=dtype)(y))
    assert LogEig()(torch.cat([x, y])).isfinite().all()


@every_layer
def test_a_nan_stays_in_its_matrix_and_a_batch_may_be_empty(make):
    layer, x = make(), SPD.random(20, 2, 4, 4).detach()
    expected = layer(x)
    x[1, 0, 2, 2] = torch.nan
    found = layer(x)
    assert found[1, 0].isnan().all()
    assert_close(found[2:], expected[2:])
    assert layer(x[:0]).shape == expected[:0].shape


def test_a_network_compiles_whole_and_reads_no_value():
    model = nn.Sequential(BiMap(4, 3), ReEig(0.7), LogEig(flatten=True))
    x = with_eigenvalues(0.3, 0.3, 2.0, 2.0).requires_grad_()
    results = [net(x) for net in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), [x, model[0].weight]) for y in results))
    with Operations() as operations:
        model(x).sum().backward()
        assert LogEig()(torch.tensor([1.0, -1.0]).diag()).isnan().all().tolist()
    assert "_local_scalar_dense" not in operations.names


def test_a_trained_bimap_finds_the_leading_eigenvectors():
    layer = BiMap(4, 2, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    x, optimizer = with_eigenvalues(0.2, 0.5, 2.0, 3.0)[0, 0], torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(80):
        optimizer.zero_grad()
        (-layer(x).trace()).backward()
        optimizer.step()
    assert_close(torch.linalg.eigvalsh(layer(x)), torch.tensor([2.0, 3.0]), 1e-8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BiMap(3, 4), ValueError, "singular"),
        (lambda: BiMap(3, 2, channels=0), ValueError, "channels"),
        (lambda: BiMap(3, 2, dtype=torch.long), TypeError, "dtype"),
        (lambda: BiMap(3, 2)(torch.eye(4)), ValueError, "3, 3"),
        (lambda: BiMap(3, 2, channels=2)(torch.ones(5, 3, 3)), ValueError, "2, 3, 3"),
        (lambda: ReEig(0), ValueError, "threshold"),
        (lambda: ReEig()(torch.ones(2, 3)), ValueError, "square"),
        (lambda: LogEig()(torch.eye(3).long()), TypeError, "floating"),
        (lambda: LogEig()(torch.tensor([1, -0.01]).diag()), ValueError, "-0.01.*ReEig"),
        (lambda: LogEig()(torch.zeros(2, 2)), ValueError, "positive definite"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
