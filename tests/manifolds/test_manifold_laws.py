"""Laws that every manifold obeys, on random points."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import riemtorch as rt
from riemtorch.optim.engine.params.member import as_real
from tests.support.catalogue import (
    BUILT_IN,
    SIBLINGS,
    assert_close,
    each,
    every_built_in_space,
    every_space,
    every_space_with,
    seed_torch,
)
from tests.support.operations import along_the_manifold, arguments, operations

pytestmark = pytest.mark.usefixtures("device")
draws = given(seed=st.integers(0, 2**31), batch=st.sampled_from([(), (3,), (2, 2)]))


def draw(space, seed, batch):
    seed_torch(seed)
    x = space.random(*batch)
    return space.manifold, x, space.tangent(x), space.tangent(x, 2.0)


@every_space
@settings(max_examples=4)
@draws
def test_passes_check_manifold(space, seed, batch):
    x = space.random()
    rt.check_manifold(space.manifold, (*batch, *space.point), dtype=x.dtype, device=x.device, seed=seed)


@every_space
@draws
def test_projection_reaches_the_manifold_from_afar(space, seed, batch):
    manifold, x, u, _ = draw(space, seed, batch)
    y = manifold.projx(x + 3 * torch.randn_like(x))
    manifold.assert_check_point_on_manifold(y)
    assert_close(manifold.projx(y), y, 1e-9)
    assert manifold.component_inner(x, u).expand_as(u).min() >= 0


@every_space_with("expmap", "logmap")
@draws
def test_logmap_inverts_expmap(space, seed, batch):
    manifold, x, u, _ = draw(space, seed, batch)
    y = manifold.expmap(x, u)
    manifold.assert_check_point_on_manifold(y)
    assert_close(manifold.logmap(x, y), u, 1e-9)
    for distance in (manifold.dist(x, y), manifold.dist(y, x), manifold.dist2(x, y).sqrt()):
        assert_close(distance, manifold.norm(x, u), 1e-9)


@every_space_with("expmap")
@draws
def test_expmap_follows_a_geodesic(space, seed, batch):
    """Restarting halfway, with the velocity found there, ends at the same point and speed."""
    manifold, x, u, _ = draw(space, seed, batch)
    middle, u = manifold.expmap(x, u), 2 * u
    rate = (manifold.expmap(x, (0.5 + 1e-5) * u) - manifold.expmap(x, (0.5 - 1e-5) * u)) / 2e-5
    tangent = rate / manifold._velocity(middle, torch.ones_like(rate)).real
    assert_close(manifold.norm(middle, tangent), manifold.norm(x, u), 1e-6)
    assert_close(manifold.expmap(middle, tangent / 2), manifold.expmap(x, u), 1e-6)


@every_built_in_space
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batches_agree_with_a_loop_and_may_be_empty(space, dtype):
    given = arguments(space, space.random(3, dtype=dtype))
    for name, operation in operations(space).items():
        looped = torch.stack([operation(*(a[i] for a in given)) for i in range(3)])
        assert looped.dtype.to_real() == dtype, name
        assert_close(operation(*given), looped, 200 * torch.finfo(dtype).eps)
        assert operation(*(a[:0] for a in given)).shape == looped[:0].shape, name


@every_built_in_space
def test_one_point_broadcasts_against_many(space):
    x = space.random()
    many, *others = arguments(space, x.expand(3, *x.shape))
    for operation in operations(space).values():
        assert_close(operation(x, *others), operation(many, *others))


@every_built_in_space
def test_operations_read_nothing_back_from_the_device(space):
    x = space.random(3).to("meta")
    for name, operation in operations(space, copy.deepcopy(space.manifold).to("meta")).items():
        assert operation(x, x, x, x).is_meta, name


@each("space", BUILT_IN, slow=SIBLINGS)
@pytest.mark.slow_on_cuda
def test_operations_trace_as_one_graph(space):
    given, table = arguments(space, space.random(2)), list(operations(space).values())

    def all_operations(*tensors):
        return [operation(*tensors) for operation in table]

    torch.compiler.reset()
    with torch.no_grad():
        assert_close(
            torch.compile(all_operations, fullgraph=True, backend="eager")(*given), all_operations(*given)
        )


@pytest.mark.thinned
@every_built_in_space
@pytest.mark.parametrize(
    ("at_origin", "apart"), [(False, 1), (False, 0), (True, 0)], ids=["apart", "equal", "origin"]
)
@pytest.mark.slow_on_cuda
def test_first_and_second_derivatives(space, at_origin, apart):
    """Also at x = y and u = 0, where only the norm and the distance have none, and must give finite ones."""
    x = space.random()
    x = space.manifold.origin(space.point, dtype=x.dtype).detach() if at_origin else x
    at, t = along_the_manifold(space, x, apart), torch.zeros(3, dtype=torch.float64, requires_grad=True)
    table = operations(space)
    for name in {"norm", "dist"}.intersection(() if apart else table):
        value = table.pop(name)(*at(t)).sum()
        assert value < 1e-7
        assert torch.autograd.grad(value, t)[0].isfinite().all(), name

    def all_operations(t):
        given = at(t)
        # The product copies gradients, as `view_as_real` cannot take them at an odd offset.
        return torch.cat([1 * as_real(operation(*given)).flatten() for operation in table.values()])

    weights = torch.randn_like(all_operations(t))

    def value_and_gradient(t):
        value = all_operations(t) @ weights
        return torch.cat([value[None], *torch.autograd.grad(value, t, create_graph=True)])

    # What gradcheck and gradgradcheck compare, at their step and tolerances, in half the evaluations.
    at_zero = value_and_gradient(t)
    derivatives = [torch.autograd.grad(entry, t, retain_graph=True)[0] for entry in at_zero[1:]]
    steps = 1e-6 * torch.eye(3, dtype=t.dtype)
    slopes = [(value_and_gradient(t + step) - value_and_gradient(t - step)) / 2e-6 for step in steps]
    torch.testing.assert_close(
        torch.stack([at_zero[1:], *derivatives]), torch.stack(slopes, 1), atol=1e-5, rtol=1e-3
    )


@every_space_with("dist")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_point_is_at_no_distance_from_itself(space, dtype):
    x = space.random(5, dtype=dtype).requires_grad_()
    distances = space.manifold.dist(x, x.clone())
    assert not distances.any()
    assert torch.autograd.grad(distances.sum(), x)[0].isfinite().all()


@every_space_with("expmap", "dist")
def test_gradient_of_squared_distance_is_the_logarithm(space):
    manifold, x = space.manifold, space.random(3).requires_grad_()
    u = space.tangent(x.detach())
    (egrad,) = torch.autograd.grad(manifold.dist(x, manifold.expmap(x.detach(), u)).square().sum() / 2, x)
    assert_close(manifold.egrad2rgrad(x, egrad), -u, 1e-8)


@every_built_in_space
def test_toward_origin(space):
    manifold, x = space.manifold, space.random(3)
    origin = manifold.origin(x.shape, dtype=x.dtype)
    manifold.assert_check_point_on_manifold(origin)
    manifold.assert_check_vector_on_tangent(x, manifold.toward_origin(x))
    if manifold.compact or manifold._has_origin:
        assert_close(manifold.toward_origin(x), 0 * x if manifold.compact else manifold.logmap(x, origin))


@every_built_in_space
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_random_points_carry_their_manifold(space, dtype, device):
    dtype = torch.promote_types(dtype, torch.complex64) if space.complex else dtype
    first, second = (
        space.manifold.random(
            (50, *space.point), dtype=dtype, generator=torch.Generator(device).manual_seed(1)
        )
        for _ in range(2)
    )
    assert rt.manifold_of(first) is space.manifold
    assert first.dtype == dtype
    assert torch.equal(first, second)
    space.manifold.assert_check_point_on_manifold(first)


@every_built_in_space
def test_copies_keep_the_geometry(space):
    manifold, (x, _, u, _) = space.manifold, arguments(space, space.random(2))
    for other in (copy.deepcopy(manifold), pickle.loads(pickle.dumps(manifold))):
        assert torch.equal(other.retr(x, u), manifold.retr(x, u))
        if manifold.dtype is None:  # one that holds tensors is equal only to itself
            assert other.half()._stacking_key == manifold._stacking_key


@every_built_in_space
@pytest.mark.slow_on_cuda
def test_projection_is_differentiable_on_and_off_the_manifold(space):
    x = space.random(2)
    for start in (x, x + 0.05 * torch.randn_like(x)):
        assert torch.autograd.gradcheck(space.manifold.projx, start.clone().requires_grad_())
