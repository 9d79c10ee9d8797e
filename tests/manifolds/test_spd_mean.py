"""The quick ways to a mean: Newton's method on SPD matrices, and a fixed number of steps anywhere."""

import mpmath
import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import SPACES, Operations, assert_close, each

pytestmark = pytest.mark.usefixtures("in_float64")
SPD = rt.SymmetricPositiveDefinite()


class General(rt.SymmetricPositiveDefinite):
    """A subclass takes the descent that serves every manifold."""


def spread(scale, *shape):
    return rt.linalg.sym(rt.linalg.sym_expm(scale * torch.randn(shape)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1e-6, 1.0, 5.0, 10.0])
def test_two_matrices_have_their_geodesic_point_as_their_mean(dtype, width):
    turns = rt.Stiefel().random(2, 3, 3).detach()
    x = SPD.cast(rt.linalg.sym(turns * (width * torch.tensor([-0.7, 0.1, 0.7])).exp() @ turns.mT), dtype)
    with mpmath.workdps(40):
        a, b = (mpmath.matrix(matrix.tolist()) for matrix in x)
        lower = mpmath.cholesky(a)
        values, vectors = mpmath.eigsy(lower**-1 * b * (lower**-1).T)
        exact = lower * vectors * mpmath.diag([value**0.25 for value in values]) * vectors.T * lower.T
    exact = torch.tensor([[float(entry) for entry in row] for row in exact.tolist()])
    ours, general = ((rt.frechet_mean(m, x, torch.tensor([3, 1])) - exact).norm() for m in (SPD, General()))
    assert ours <= max(8 * torch.finfo(dtype).eps * exact.norm(), general)


@pytest.mark.parametrize("scale", [0.0, 0.5, 1.5])
def test_newton_gives_the_general_descents_values_and_gradients(scale):
    x, weights = spread(scale, 2, 5, 3, 3).requires_grad_(), torch.rand(2, 5).requires_grad_()
    means = [rt.frechet_mean(manifold, x, weights, dim=1) for manifold in (SPD, General())]
    assert_close(*means, 1e-13)
    gradient = torch.randn(2, 3, 3)
    assert_close(*(torch.autograd.grad(mean, [x, weights], gradient) for mean in means), 1e-10)


def test_newton_takes_few_decompositions_and_warns_if_it_is_cut_short():
    x = SPD.random(32, 10, 10, dtype=torch.float32).requires_grad_()
    with Operations() as operations:
        rt.frechet_mean(SPD, x).sum().backward()
    assert operations.names.count("_linalg_eigh") <= 8
    assert "_linalg_svd" not in operations.names
    with pytest.warns(UserWarning, match="max_iter") as caught:
        rt.frechet_mean(SPD, x, max_iter=1)
    assert caught[0].filename == __file__


WIDE = {
    "spd": (SPD, lambda: spread(2.0, 12, 2, 3, 3)),
    "log-euclidean": (rt.SymmetricPositiveDefinite("LEM"), lambda: spread(2.0, 12, 2, 3, 3)),
    "ball": (rt.PoincareBall(0.5), lambda: rt.PoincareBall(0.5).random(12, 2, 6, std=3.0)),
    "lorentz": (rt.Lorentz(2.0), lambda: rt.Lorentz(2.0).random(12, 2, 6, std=6.0)),
    "stereographic": (rt.Stereographic(-1.0), lambda: rt.PoincareBall().random(12, 2, 6, std=3.0)),
    "sphere": (rt.Sphere(), lambda: rt.Sphere().projx(1 + torch.randn(12, 2, 6))),
}


@each("manifold,make", WIDE)
@torch.no_grad()
def test_fixed_steps_converge_in_clouds_where_whole_steps_would_not(manifold, make):
    x, weights = make(), 0.5 + torch.rand(12, 2)
    exact = rt.frechet_mean(manifold, x, weights)
    assert manifold.dist(rt.frechet_mean(manifold, x, weights, steps=35), exact).max() < 1e-6


@each("space", {name: SPACES[name] for name in ("spd", "ball-c", "lorentz", "product")})
def test_fixed_steps_read_no_value_and_have_their_own_gradients(space):
    centre = space.random().expand(4, *space.point)
    x = space.manifold.expmap(centre, space.tangent(centre)).detach().requires_grad_()
    weights = (0.5 + torch.rand(4)).requires_grad_()

    def mean(x, weights):
        return rt.frechet_mean(space.manifold, x, weights, steps=1)

    assert torch.autograd.gradcheck(mean, (x, weights), fast_mode=True)
    with Operations() as operations:
        mean(x, weights).sum().backward()
    assert "_local_scalar_dense" not in operations.names
    assert mean(x, torch.tensor([1, 1, 1, -1])).isnan().any()
    assert mean(x.bfloat16(), None).dtype == torch.bfloat16


def test_fixed_steps_compile_and_refuse_a_bad_number():
    def mean(x, weights):
        return rt.frechet_mean(lorentz, x, weights, dim=1, steps=2)

    lorentz = rt.Lorentz()
    inputs = lorentz.random(2, 5, 3).detach(), torch.rand(5)
    assert_close(torch.compile(mean, fullgraph=True, backend="aot_eager")(*inputs), mean(*inputs))
    for steps in (-1, 1.5, True):
        with pytest.raises(ValueError, match="steps"):
            rt.frechet_mean(lorentz, inputs[0], steps=steps)


def test_one_matrix_and_no_means():
    x = SPD.random(1, 3, 3).detach()
    assert_close(rt.frechet_mean(SPD, x), x[0], 1e-15)
    assert rt.frechet_mean(SPD, SPD.random(3, 0, 2, 2)).shape == (0, 2, 2)


@pytest.mark.parametrize("manifold", [rt.SymmetricPositiveDefinite(), rt.Sphere()], ids=["spd", "sphere"])
def test_a_second_derivative_of_the_converged_mean_is_refused(manifold):
    x = manifold.random(4, 3, 3).detach().requires_grad_()
    (slope,) = torch.autograd.grad(rt.frechet_mean(manifold, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="steps"):
        torch.autograd.grad(slope.square().sum(), x)
