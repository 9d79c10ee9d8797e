"""Moments are means over independent chains, so their standard error is known. Bounds are four of those."""

import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from scipy import integrate, special

import riemtorch as rt
from riemtorch.optim.engine import Randomness
from riemtorch.optim.engine.params.member import Member, as_real
from riemtorch.samplers import RHMC, RSGLD
from riemtorch.samplers.capabilities import find_capabilities, probe_capabilities
from riemtorch.samplers.site import Site
from tests.support.catalogue import BUILT_IN, SPACES, Space, WeightedSphere, assert_close, each
from tests.support.sampling import CHAINS, RUNS, assert_mean, chains_at, every_sampler

pytestmark = pytest.mark.usefixtures("in_float64")
every_run = each("run", RUNS)


def sample(run, params, closure):
    make, steps = run
    sampler = make(params, chains=len(params[0]))
    sampler.burnin = False
    for _ in range(steps):
        sampler.step(closure)
    return sampler


def mean_by_quadrature(function, density, low, high):
    weighted = integrate.quad(lambda t: function(t) * density(t), low, high)[0]
    return weighted / integrate.quad(density, low, high)[0]


def fisher_mean(concentration):
    """Of the cosine, under von Mises-Fisher on the 2-sphere."""
    return 1 / math.tanh(concentration) - 1 / concentration


@every_run
def test_a_padding_row_is_a_constant_of_the_density(run):
    """Each row is a chain of its own, drawn toward the padding row."""
    table = rt.nn.ManifoldEmbedding(CHAINS, 3, rt.Sphere(), padding_idx=0)
    pole = table.weight[0].detach().clone()

    def log_prob():
        assert_close(table.weight[0], pole)
        return 5 * table.weight @ table.weight[0]

    sample(run, [table.weight], log_prob)
    assert_mean(table.weight[1:] @ pole, fisher_mean(5))


@every_run
def test_a_correlated_gaussian_and_a_complex_one(run):
    mean, covariance = torch.tensor([0.5, -0.3]), torch.tensor([[0.25, 0.12], [0.12, 0.2]])
    x = torch.zeros(CHAINS, 2, requires_grad=True)
    z = torch.zeros(CHAINS, dtype=torch.complex128, requires_grad=True)
    target = torch.distributions.MultivariateNormal(mean, covariance)
    sample(run, [x, z], lambda: target.log_prob(x) - 2 * (z - 0.5j).abs() ** 2)
    assert_mean(x, mean)
    assert_mean((x - mean)[:, None] * (x - mean)[..., None], covariance)
    assert_mean(as_real(z), torch.tensor([0, 0.5]))
    assert_mean(as_real(z - 0.5j) ** 2, 0.25)


@every_run
def test_von_mises_fisher_in_float32_with_a_gaussian_that_depends_on_it(run):
    x = chains_at(rt.Sphere(), 3, dtype=torch.float32)
    y = torch.zeros(CHAINS, dtype=torch.float32, requires_grad=True)
    sample(run, [x, y], lambda: 5 * x[:, 2] - 2 * (y - x[:, 2] / 2) ** 2)
    assert_mean(x, torch.tensor([0, 0, fisher_mean(5)]))
    assert_mean(y, fisher_mean(5) / 2)
    assert x.manifold.check_point_on_manifold(x)


@every_run
def test_a_radial_density_in_hyperbolic_space(run):
    spaces = {rt.PoincareBall(c=2.0): 3, rt.Lorentz(k=0.5): 4, rt.Scaled(rt.PoincareBall(), 0.5**0.5): 3}
    params = [chains_at(manifold, size) for manifold, size in spaces.items()]
    squares = [partial(x.manifold.dist2, x, x.detach().clone()) for x in params]
    sample(run, params, lambda: -2 * sum(square() for square in squares))
    expected = mean_by_quadrature(np.square, lambda r: np.exp(-2 * r**2) * np.sinh(2**0.5 * r) ** 2, 0, 8)
    for square in squares:
        assert_mean(square(), expected)


@every_run
def test_matrix_langevin_on_stiefel_under_both_metrics(run):
    """The first column is von Mises-Fisher, and the second is uniform on the circle around it."""
    params = [chains_at(rt.Stiefel(canonical), 3, 2, count=600) for canonical in (True, False)]
    sample(run, params, lambda: sum(4 * x[:, 2, 0] for x in params))
    for x in params:
        assert_mean(x[:, 2, 0], fisher_mean(4))
        assert_mean(x[:, 2, 1] ** 2, fisher_mean(4) / 4)


@every_run
def test_wishart_on_spd(run):
    """The volume is det(X)^(-3/2) dX, so this is Wishart with 8 degrees of freedom and mean 1.6 I."""
    x = chains_at(rt.SymmetricPositiveDefinite(), 2, 2, count=400)
    sample(run, [x], lambda: 4 * x.logdet() - 2.5 * x.diagonal(dim1=1, dim2=2).sum(-1))
    assert_mean(x, 1.6 * torch.eye(2))


@every_run
def test_a_product_with_a_simplex_beside_a_complex_circle(run):
    """The simplex's volume is Dirichlet(1/2)."""
    product, powers = rt.ProductManifold((rt.Simplex(), 3), (rt.Sphere(), 3)), torch.tensor([2.0, 3, 5])
    x, z = chains_at(product, 6, count=1000), chains_at(rt.ComplexCircle(), count=1000)
    sample(run, [x, z], lambda: x[:, :3].log() @ powers + 5 * x[:, 5] + 4 * z.real)
    assert_mean(x, torch.cat([(powers + 0.5) / 11.5, torch.tensor([0, 0, fisher_mean(5)])]))
    assert_mean(z.real, special.i1(4) / special.i0(4))


def test_rhmc_has_no_bias_where_geodesics_reverse_momentum():
    x = chains_at(rt.Simplex(), 3)
    sample((partial(RHMC, epsilon=1.2, n_steps=3), 15), [x], lambda: 0 * x.sum(-1))
    assert_mean(x.square().sum(-1), 0.6)  # of Dirichlet(1/2)


def test_rhmc_has_no_bias_where_a_wall_rejects_many_steps():
    y = torch.ones(4000, requires_grad=True)
    sampler = sample(
        (partial(RHMC, epsilon=1.2), 40), [y], lambda: torch.where(y > 0, -(y**2) / 2, -math.inf)
    )
    assert sampler.rejection_rate > 0.25
    assert_mean(y, math.sqrt(2 / math.pi))
    spread = math.sqrt(0.25 / (40 * 4000))
    assert abs(1 - np.mean(sampler.acceptance_probs) - sampler.rejection_rate) < 4 * spread


def test_rhmc_with_one_chain_and_a_step_size_for_each_group():
    x, y = torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)
    sampler = RHMC([{"params": [x]}, {"params": [y], "epsilon": 0.14}], epsilon=1.4)
    squares = []
    for _ in range(800):
        sampler.step(lambda: -(x**2) / 2 - 50 * y**2)
        squares.append([x.item() ** 2, 100 * y.item() ** 2])
    assert_mean(torch.tensor(squares).reshape(20, 40, 2).mean(1), 1)  # without the test it would be 2


class HalfLine(rt.Manifold):
    """The metric dx²/x², with a first-order retraction and no frame."""

    ndim = 0

    def projx(self, x):
        return x.abs()

    def proju(self, x, u):
        return u + 0 * x

    def egrad2rgrad(self, x, u):
        return x**2 * u

    def inner(self, x, u, v=None, *, keepdim=False):
        return u * (u if v is None else v) / x**2

    def retr(self, x, u):
        return x + u


def test_rsgld_corrects_first_order_retractions():
    line = rt.ManifoldParameter(torch.ones(CHAINS), rt.Scaled(HalfLine(), 0.8))
    sample((partial(RSGLD, epsilon=0.015), 120), [line], lambda: -2 * line.log() ** 2)
    assert_mean(line.log(), 0)  # the plain retraction gives -1/4
    assert_mean(line.log() ** 2, 0.25)
    # [[p, 1 - p], [1 - p, p]], whose volume is Beta(1/2, 1/2).
    x = chains_at(rt.BirkhoffPolytope(), 2, 2, count=1000)
    sample((partial(RSGLD, epsilon=0.04), 60), [x], lambda: x[:, 0].log() @ torch.tensor([8.0, 3.0]))
    assert_mean(x[:, 0, 0], 8.5 / 12)


NO_GEODESICS = {name: space for name, space in SPACES.items() if not space.defines("expmap")}


@each("space", NO_GEODESICS)
@torch.no_grad()
def test_without_expmap_a_move_has_the_geodesics_acceleration(space):
    site, h = Site(space.parameter(3), "x", None, False), 1e-4
    x = site.read()
    u = space.tangent(x)
    bend = site.manifold.acc(x, u) * h**2 / 2
    found = space.invariant(site.move(x, h * u)) + space.invariant(site.move(x, -h * u))
    expected = space.invariant(x + h * u + bend) + space.invariant(x - h * u + bend)
    assert (found - expected).abs().max() < 1e-5 * h**2


class Stretched(rt.Euclidean):
    """It inherits a frame that its metric makes wrong."""

    _is_flat = False

    def inner(self, x, u, v=None, *, keepdim=False):
        return 4 * super().inner(x, u, v, keepdim=keepdim)

    def egrad2rgrad(self, x, u):
        return u / 4


@each("space", SPACES | {"stretched": Space(Stretched(1), (3,))})
@torch.no_grad()
def test_the_covariance_of_the_noise_is_the_inverse_metric(space):
    point = space.random()
    site = Site(
        rt.ManifoldParameter(point.expand(500, *point.shape).clone(), space.manifold), "x", 500, False
    )
    manifold, x = site.manifold, site.read()
    u = manifold.proju(x, torch.randn_like(x))
    noise = site.noise(x, Randomness(0))
    assert manifold.check_vector_on_tangent(x, noise)
    assert_mean((manifold.inner(x, noise, u) ** 2 / manifold.inner(x, u)).reshape(500, -1).mean(-1), 1)


@each("space", BUILT_IN)
def test_built_in_manifolds_have_what_is_assumed_of_them(space):
    member = Member(space.parameter(3), "x", True)
    assert find_capabilities(member) == probe_capabilities(member)


@pytest.mark.thinned
@each("space", SPACES)
@every_sampler
def test_every_manifold_is_kept_or_refused_by_name_and_huge_steps_do_not_crash(space, make, recwarn):
    x = space.parameter(3, dtype=torch.float32)
    if make.func is not RSGLD and not space.defines("expmap"):
        with pytest.raises(ValueError, match=f"{space.manifold.name}.*no reversible geodesic flow"):
            make([x])
        return

    def closure():
        assert x.isfinite().all()
        return -as_real(space.invariant(x)).sub(0.3).square().sum()

    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # torch's own first jvp calls it
    start, sampler = x.detach().clone(), make([x], epsilon=1e-3)
    sampler.step(closure)
    assert not torch.equal(x, start) and x.grad is None and not recwarn
    assert space.manifold.check_point_on_manifold(x)
    for sampler.param_groups[0]["epsilon"] in (1e3, 1e30):
        sampler.step(closure)
        assert x.isfinite().all()
        if make.func is RHMC:
            assert space.manifold.check_point_on_manifold(x)


def test_false_geodesics_and_large_frameless_points_are_refused():
    class Projecting(rt.Sphere):
        def transp(self, x, y, v):
            return self.proju(y, v)

    class Pretending(WeightedSphere):
        expmap = WeightedSphere.retr

    with pytest.raises(ValueError, match=r"Projecting.*geodesic_flow does not give"):
        RHMC([chains_at(Projecting(), 3, count=2)])
    RSGLD([chains_at(Projecting(), 3, count=2)])
    with pytest.raises(ValueError, match=r"Pretending.*constant speed"):
        RSGLD([chains_at(Pretending(), 3, count=2)])
    with pytest.raises(ValueError, match="to_frame and from_frame"):
        RSGLD([chains_at(WeightedSphere(), 300, count=2)])
