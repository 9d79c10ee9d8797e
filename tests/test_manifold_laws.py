"""Laws that every manifold obeys, on random points."""

import copy
import pickle

import pytest
import torch
from catalogue import assert_close, every_built_in_space, every_space
from hypothesis import given
from hypothesis import strategies as st

import riemtorch as rt

draws = given(seed=st.integers(0, 2**31), batch=st.sampled_from([(), (3,), (2, 2)]))


def draw(space, seed, batch):
    torch.manual_seed(seed)
    x = space.random(*batch)
    return space.manifold, x, space.tangent(x), space.tangent(x, 2.0)


@every_space
@draws
def test_projections_are_idempotent_and_linear(space, seed, batch):
    manifold, x, u, _ = draw(space, seed, batch)
    a, b = torch.randn_like(x), torch.randn_like(x)
    y = manifold.projx(x + 3 * a)
    manifold.assert_check_point_on_manifold(y)
    assert_close(manifold.projx(y), y)
    assert_close(manifold.proju(x, u), u)
    assert_close(manifold.proju(x, a - 2 * b), manifold.proju(x, a) - 2 * manifold.proju(x, b))
    manifold.assert_check_vector_on_tangent(x, manifold.proju(x, a))


@every_space
@draws
def test_riemannian_gradient_is_dual_to_the_euclidean_one(space, seed, batch):
    manifold, x, u, _ = draw(space, seed, batch)
    egrad = torch.randn_like(x)
    rgrad = manifold.egrad2rgrad(x, egrad)
    manifold.assert_check_vector_on_tangent(x, rgrad)
    assert_close(manifold.inner(x, rgrad, u), (egrad * u).reshape(*batch, -1).sum(-1))
    assert_close(manifold.component_inner(x, u).sum(), manifold.inner(x, u).sum())


@every_space
@draws
def test_retraction_starts_along_its_tangent_and_transport_lands(space, seed, batch):
    manifold, x, u, v = draw(space, seed, batch)
    assert_close(manifold.retr(x, 0 * u), x)
    assert_close((manifold.retr(x, 1e-6 * u) - manifold.retr(x, -1e-6 * u)) / 2e-6, u, 1e-7)
    y, carried = manifold.retr_transp(x, u, v)
    assert_close(y, manifold.retr(x, u))
    manifold.assert_check_vector_on_tangent(y, carried)
    manifold.assert_check_vector_on_tangent(y, manifold.transp(x, y, v))
    assert_close(manifold.transp(x, x, v), v)


@every_built_in_space
@draws
def test_logmap_inverts_expmap(space, seed, batch):
    manifold, x, u, _ = draw(space, seed, batch)
    y = manifold.expmap(x, u)
    manifold.assert_check_point_on_manifold(y)
    assert_close(manifold.logmap(x, y), u, 1e-9)
    assert_close(manifold.dist(x, y), manifold.norm(x, u), 1e-9)
    assert_close(manifold.dist(y, x), manifold.norm(x, u), 1e-9)


@every_built_in_space
@draws
def test_expmap_follows_a_geodesic(space, seed, batch):
    """Restarting halfway, with the velocity found there, ends at the same point and speed."""
    manifold, x, _, u = draw(space, seed, batch)
    middle = manifold.expmap(x, u / 2)
    velocity = (manifold.expmap(x, (0.5 + 1e-5) * u) - manifold.expmap(x, (0.5 - 1e-5) * u)) / 2e-5
    assert_close(manifold.norm(middle, velocity), manifold.norm(x, u), 1e-6)
    assert_close(manifold.expmap(middle, velocity / 2), manifold.expmap(x, u), 1e-6)


@every_built_in_space
@draws
def test_frames_are_isometries(space, seed, batch):
    manifold, x, u, v = draw(space, seed, batch)
    a, b = manifold.to_frame(x, u), manifold.to_frame(x, v)
    z = torch.randn_like(a)
    assert_close((a * b).sum(), manifold.inner(x, u, v).sum())
    assert_close(manifold.from_frame(x, a), u)
    assert_close(manifold.inner(x, manifold.from_frame(x, z), u).sum(), (z * a).sum())
    assert_close(manifold.project_frame(x, z), manifold.to_frame(x, manifold.from_frame(x, z)))


@every_space
@draws
def test_frame_gradient_is_the_transpose_of_from_frame(space, seed, batch):
    manifold, x, _, _ = draw(space, seed, batch)
    egrad = torch.randn_like(x)
    framed = manifold.egrad2frame(x, egrad)
    z = torch.randn_like(framed)
    assert_close((framed * z).sum(), (egrad * manifold.from_frame(x, z)).sum())
    assert_close(manifold.project_frame(x, framed), framed)


def operations(manifold, x, y, u, v):
    return {
        "projx": lambda: manifold.projx(x + v),
        "proju": lambda: manifold.proju(x, y),
        "egrad2rgrad": lambda: manifold.egrad2rgrad(x, y),
        "inner": lambda: manifold.inner(x, u, v),
        "norm": lambda: manifold.norm(x, u, keepdim=True),
        "retr": lambda: manifold.retr(x, u),
        "retr_transp": lambda: manifold.retr_transp(x, u, v)[1],
        "transp": lambda: manifold.transp(x, y, v),
        "expmap": lambda: manifold.expmap(x, u),
        "logmap": lambda: manifold.logmap(x, y),
        "dist": lambda: manifold.dist(x, y),
        "to_frame": lambda: manifold.to_frame(x, u),
    }


@every_built_in_space
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batches_agree_with_a_loop_and_inputs_stay(space, dtype):
    manifold, x = space.manifold, space.random(3, dtype=dtype)
    u, v = space.tangent(x), space.tangent(x)
    arguments = (x, manifold.expmap(x, u), u, v)
    before = [a.clone() for a in arguments]
    for name, operation in operations(manifold, *arguments).items():
        looped = torch.stack([operations(manifold, *(a[i] for a in arguments))[name]() for i in range(3)])
        assert looped.dtype == dtype
        assert_close(operation(), looped, 200 * torch.finfo(dtype).eps)
        assert len(operations(manifold, *(a[:0] for a in arguments))[name]()) == 0
    assert all(map(torch.equal, arguments, before))


@every_built_in_space
def test_one_point_broadcasts_against_many(space):
    manifold, x = space.manifold, space.random()
    many = x.expand(3, *x.shape)
    u, v = space.tangent(many), space.tangent(many)
    y = manifold.expmap(many, u)
    for name, operation in operations(manifold, x, y, u, v).items():
        assert_close(operation(), operations(manifold, many, y, u, v)[name]())


@every_built_in_space
def test_operations_stay_on_the_device(space):
    x = space.random(3).to("meta")
    for name, operation in operations(space.manifold, x, x, x, x).items():
        if name not in ("logmap", "dist") or space.manifold.ndim < 2:  # Stiefel's iterate until they converge
            assert operation().is_meta


@every_built_in_space
@pytest.mark.parametrize("at_origin", [False, True])
def test_derivatives_are_right_at_zero_length(space, at_origin):
    manifold = space.manifold
    x = manifold.origin(space.point, dtype=torch.float64).detach() if at_origin else space.random()
    u, zero = space.tangent(x), torch.zeros((), dtype=torch.float64)

    def velocity(curve):
        return torch.autograd.functional.jacobian(curve, zero)

    assert_close(velocity(lambda t: manifold.expmap(x, t * u)), u)
    assert_close(velocity(lambda t: manifold.logmap(x, manifold.retr(x, t * u))), u, 1e-9)
    assert velocity(lambda t: manifold.transp(x, manifold.retr(x, t * u), u)).isfinite().all()
    assert velocity(lambda t: manifold.dist(x, manifold.retr(x, t * u))).isfinite()
    assert velocity(lambda t: manifold.norm(x, t * u)) == 0
    assert manifold.dist(x, x) < 1e-15


@every_built_in_space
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
    assert_close(manifold.toward_origin(x), 0 * x if manifold.compact else manifold.logmap(x, origin))


@every_built_in_space
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_random_points_carry_their_manifold(space, dtype):
    first, second = (
        space.manifold.random((50, *space.point), dtype=dtype, generator=torch.Generator().manual_seed(1))
        for _ in range(2)
    )
    assert rt.manifold_of(first) is space.manifold
    assert first.dtype == dtype
    assert torch.equal(first, second)
    space.manifold.assert_check_point_on_manifold(first)


@every_built_in_space
def test_copies_and_casts_keep_the_geometry(space):
    manifold = space.manifold
    for other in (copy.deepcopy(manifold).half(), pickle.loads(pickle.dumps(manifold))):
        assert other.geometry == manifold.geometry


@every_built_in_space
def test_projection_is_differentiable_on_and_off_the_manifold(space):
    x = space.random(2)
    for start in (x, x + 0.05 * torch.randn_like(x)):
        assert torch.autograd.gradcheck(space.manifold.projx, start.clone().requires_grad_())
