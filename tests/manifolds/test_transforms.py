"""Forward mode and `vmap`, for every operation of every manifold."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import hessian, jacfwd, jvp, vmap

import riemtorch as rt
from riemtorch.optim.engine.params.member import as_real
from tests.support.catalogue import SIBLINGS, SPACES, Space, assert_close, each
from tests.support.operations import along_the_manifold, arguments, operations

MORE = {
    "stiefel-polar": Space(rt.Stiefel(retraction="polar"), (4, 2)),
    "stiefel-cayley": Space(rt.Stiefel(retraction="cayley"), (4, 2), complex=True),
    "grassmann-complex": Space(rt.Grassmann(retraction="polar"), (4, 2), complex=True),
    "siegel-finsler": Space(rt.UpperHalf("fone", retraction="exp"), (2, 2), complex=True),
    "matrix-product": Space(
        rt.ProductManifold((rt.SpecialOrthogonal(), (2, 2)), (rt.Scaled(rt.Oblique(), 2.0), (3, 2))), (10,)
    ),
}
every_space = each("space", SPACES | MORE, slow=SIBLINGS | set(MORE) - {"stiefel-polar"})
# torch scripts its own decompositions when forward mode is first used.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def all_operations(space):
    manifold, table = space.manifold, operations(space)
    table |= {
        "origin": lambda x, y, u, v: x + manifold.origin(space.point, dtype=x.dtype),
        "component_inner": lambda x, y, u, v: manifold.component_inner(x, u, v),
        "from_frame": lambda x, y, u, v: manifold.from_frame(x, manifold._egrad2frame(x, y)),
        "toward_origin": lambda x, y, u, v: manifold.toward_origin(x),
        "acc": lambda x, y, u, v: manifold.acc(x, u),
    }
    if space.defines("expmap", "dist"):
        table["geodesic_flow"] = lambda x, y, u, v: manifold.geodesic_flow(x, u)[1]
        table["cdist"] = lambda x, y, u, v: manifold.cdist(x[None], torch.stack([y, manifold.retr(x, v)]))
    return table


def along_a_path(space, leave_out=()):
    """Every operation's result, as a function of three numbers."""
    at, table = along_the_manifold(space, space.random(), 1), all_operations(space)

    def results(t):
        given = at(t)
        return {
            name: 1 * as_real(operation(*given)) for name, operation in table.items() if name not in leave_out
        }

    return results


@every_space
@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (None, 0, None, 0)], ids=["all", "some"])
def test_vmap_agrees_with_a_loop(space, in_dims):
    x = space.random(2) if in_dims[0] == 0 else space.random().expand(2, *space.point)
    given = [a if dim == 0 else a[0] for a, dim in zip(arguments(space, x), in_dims, strict=True)]
    members = [[a[i] if dim == 0 else a for a, dim in zip(given, in_dims, strict=True)] for i in range(2)]
    with torch.no_grad():
        for name, operation in all_operations(space).items():
            looped = torch.stack([operation(*member) for member in members])
            assert_close({name: vmap(operation, in_dims)(*given)}, {name: looped}, 1e-9)


@every_space
def test_jvp_matches_finite_differences(space):
    # The default `acc` calls jvp, which torch cannot nest in a dual level. The test of Hessians has it.
    results = along_a_path(space, () if space.manifold._defines("acc") else ("acc",))
    t, direction = torch.tensor([[0, 0, 0], [1, -0.7, 0.4]]).double()
    with torch.no_grad():
        after, before = results(1e-6 * direction), results(-1e-6 * direction)
        slopes = {name: (after[name] - before[name]) / 2e-6 for name in after}
        assert_close(jvp(results, (t,), (direction,))[1], slopes, 1e-6)
        with forward_ad.dual_level():
            for name, dual in results(forward_ad.make_dual(t, direction)).items():
                if (tangent := forward_ad.unpack_dual(dual).tangent) is None:
                    tangent = torch.zeros_like(slopes[name])
                assert_close({name: tangent}, {name: slopes[name]}, 1e-6)


@every_space
@each("second", {"hessian": hessian, "forward": lambda f: jacfwd(jacfwd(f))}, slow={"forward"})
def test_second_derivatives_in_forward_mode_match_finite_differences(space, second):
    results, t = along_a_path(space), torch.zeros(3, dtype=torch.float64)
    weights = {name: torch.randn_like(value) for name, value in results(t).items()}

    def total(t):
        return sum((weights[name] * value).sum() for name, value in results(t).items())

    direction = torch.tensor([1, -0.7, 0.4], dtype=t.dtype)
    after, before = (torch.autograd.functional.jacobian(total, side * direction) for side in (1e-6, -1e-6))
    slope = (after - before) / 2e-6
    assert_close(second(total)(t) @ direction, slope, 1e-5)


@each("space", {name: SPACES[name] for name in ("sphere", "oblique", "product")})
def test_a_seeded_origin_traces_as_one_graph(space):
    def shifted(x):
        return x + space.manifold.origin(space.point, dtype=x.dtype)

    x = space.random()
    torch.compiler.reset()
    assert_close(torch.compile(shifted, fullgraph=True, backend="aot_eager")(x), shifted(x))


def test_a_stiefel_pair_that_is_too_far_apart_raises_under_vmap_too():
    x = rt.Stiefel().random(2, 4, 2).detach()
    with pytest.raises(ValueError, match="did not converge"):
        vmap(rt.Stiefel().dist)(x, torch.stack([x[0], -x[1]]))
