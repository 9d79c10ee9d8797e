"""Weights read along an axis and in blocks, manifolds with a radius, and `FixedNorm`."""

import io
import math
from functools import partial

import numpy as np
import pytest
import torch

import riemtorch as rt
from riemtorch.manifolds.views import fit_to_weight
from tests.support.catalogue import OPTIMIZERS, Space, assert_close, each, step_with

# For each: the manifold, the weight's shape, the layout, and how to cut the weight into a stack of points.
CUTS = {
    "columns": (rt.Sphere(), (4, 3), {"axis": 1}, lambda w: w.T),
    "transposed-filters": (rt.Sphere(), (2, 3, 2), {"axis": -2}, lambda w: w.transpose(0, 1).flatten(1)),
    "tall-blocks": (rt.Stiefel(), (12, 3), {"blocks": 3}, lambda w: torch.stack(w.chunk(3))),
    "wide-blocks": (rt.Stiefel(), (6, 4), {"blocks": 3}, lambda w: torch.stack(w.chunk(3)).mT),
    "blocks-of-columns": (
        rt.Stiefel(),
        (5, 6),
        {"axis": 1, "blocks": 2},
        lambda w: torch.stack(w.chunk(2, 1)),
    ),
    "stack": (rt.Stiefel(), (4, 5, 2), {"blocks": 4}, lambda w: w),
    "wide-stack": (rt.Stiefel(), (3, 2, 5), {"blocks": 3}, lambda w: w.mT),
    "stack-inside": (rt.Stiefel(), (5, 3, 2), {"axis": 1, "blocks": 3}, lambda w: w.transpose(0, 1)),
    "norms-of-blocks": (rt.FixedNorm(2), (4, 3), {"blocks": 2}, lambda w: torch.stack(w.chunk(2))),
    "pieces-of-a-bias": (rt.Sphere(), (6,), {"blocks": 2}, lambda w: torch.stack(w.chunk(2))),
}
UNFUSED = {name: partial(OPTIMIZERS[name], fused=False) for name in ("sgd-nesterov", "adam-amsgrad")}
STEPPERS = OPTIMIZERS | UNFUSED | {"adamw": torch.optim.AdamW}
del STEPPERS["adam"], STEPPERS["sgd"]
every_cut = each("base,shape,layout,cut", CUTS)


@every_cut
def test_a_view_is_the_product_of_its_pieces(base, shape, layout, cut):
    view, weight = fit_to_weight(base, torch.Size(shape), **layout), torch.randn(shape, dtype=torch.float64)
    assert torch.equal(view._view(weight), cut(weight))
    assert torch.equal(view._store(cut(weight)), weight)
    assert (
        fit_to_weight(base, weight.shape, axis=view.axis, blocks=view.blocks)._stacking_key
        == view._stacking_key
    )
    assert fit_to_weight(view, weight.shape)._stacking_key == view._stacking_key
    x = view.projx(weight)
    assert_close(cut(x), base.projx(cut(weight)))
    y = view.retr(x, 0.1 * view.proju(x, torch.randn_like(x)))
    assert_close(view.dist(x, y).norm(), base.dist(cut(x), cut(y)).norm())
    rt.check_manifold(view, shape, dtype=torch.float64)


@pytest.mark.thinned
@every_cut
@each("make", STEPPERS)
def test_a_weight_trains_as_the_stack_of_its_pieces_does(base, shape, layout, cut, make):
    view = fit_to_weight(base, torch.Size(shape), **layout)
    if make is OPTIMIZERS["muon"] and (view.transposed or len(shape) == 1):
        pytest.skip("Muon goes by the weight's own shape, which this stack does not have")
    weight = rt.ManifoldParameter(view.projx(torch.randn(shape, dtype=torch.float64)), view)
    stack = rt.ManifoldParameter(cut(weight.detach()).contiguous().clone(), base)
    gradients = [torch.randn_like(weight) * torch.randn_like(weight).exp() for _ in range(4)]
    for param, steps in ((weight, gradients), (stack, list(map(cut, gradients)))):
        torch.manual_seed(0)
        optimizer = make([param])
        for gradient in steps:
            step_with(optimizer, [param], [gradient.contiguous()])
    assert_close(cut(weight.detach()), stack.detach(), 1e-9)


def test_blocks_change_nothing_where_rows_are_points():
    sphere = rt.Sphere()
    assert fit_to_weight(sphere, torch.Size((6, 4)), blocks=3) is sphere


@pytest.mark.parametrize(
    ("manifold", "layout", "message"),
    [
        (rt.Stiefel(), {"axis": 3}, "axis must be an integer from -3 to 2"),
        (rt.Stiefel(), {"axis": 1.0}, "axis must be"),
        (rt.Stiefel(), {"blocks": 0}, "positive integer"),
        (rt.Stiefel(), {"blocks": True}, "positive integer"),
        (rt.Sphere(), {"axis": 1, "blocks": 3}, "does not divide the 4 outputs"),
        (rt.FixedNorm(3), {"blocks": 2}, "vectors or matrices"),
        (rt.FixedRank(2, 2, 2), {"blocks": 2}, "no axis of outputs"),
    ],
)
def test_bad_layouts(manifold, layout, message):
    with pytest.raises(ValueError, match=message):
        fit_to_weight(manifold, torch.Size((6, 4, 2)), **layout)


@pytest.mark.parametrize(
    "layout", [{"blocks": True}, {"blocks": 1.0}, {"axis": False}, {"axis": 0.0}], ids=str
)
def test_what_only_equals_the_default_layout_is_refused(layout):
    with pytest.raises(ValueError, match="integer"):
        rt.constrain(torch.nn.Linear(6, 4), "weight", rt.Stiefel(), **layout)


def test_a_layout_may_be_given_in_numpy_integers():
    saved = [
        rt.constraints(rt.constrain(torch.nn.Linear(4, 6), "weight", rt.Stiefel(), axis=one, blocks=2 * one))
        for one in (1, np.int64(1))
    ]
    assert repr(saved[0]) == repr(saved[1])


@pytest.mark.parametrize("axis", [0, 1])
def test_an_all_zero_block_is_refused_where_no_point_is_nearest(axis):
    def layer(manifold=None):
        layer = torch.nn.Linear(6, 6)
        if manifold is not None:
            rt.constrain(layer, "weight", manifold, axis=axis, blocks=3)
        layer.weight.detach().narrow(axis, 2, 2).zero_()
        return layer

    with pytest.raises(ValueError, match="part 1 of its 3 is all zero"):
        rt.constrain(layer(), "weight", rt.Stiefel(), axis=axis, blocks=3)
    with pytest.raises(ValueError, match="part 1 of its 3 is all zero"):
        rt.project_(layer(rt.Stiefel()))
    kept = rt.constrain(layer(), "weight", rt.FixedNorm(2), axis=axis, blocks=3)
    assert not rt.project_(kept).weight.narrow(axis, 2, 2).any()


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (rt.Sphere(radius=0.3), (4,)),
        (rt.SphereExact(complement=torch.ones(4, 1), radius=20), (4,)),
        (rt.Stiefel(radius=3, retraction="cayley"), (5, 2)),
        (rt.Stiefel(canonical=False, radius=0.5, retraction="polar"), (5, 2)),
        (rt.EuclideanStiefelExact(radius=2), (4, 2)),
    ],
    ids=repr,
)
def test_a_radius_is_the_ambient_norm(manifold, shape):
    rt.check_manifold(manifold, shape)
    for x in (manifold.random(shape).detach(), manifold.origin(shape).detach()):
        columns = x.reshape(len(x), -1) / manifold.radius
        assert_close(columns.T @ columns, torch.eye(columns.shape[1]), 1e-5)
        assert not manifold.check_point_on_manifold(1.001 * x)
    torch.save(manifold, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded.projx(x + 1), manifold.projx(x=x + 1))


def test_distances_on_a_sphere_are_arcs():
    x, y = torch.tensor([[3.0, 0.0]]), torch.tensor([[0.0, 3.0]])
    for sphere in (rt.Sphere(radius=3), rt.FixedNorm()):
        assert_close(sphere.logmap(x, y), y * math.pi / 2, 1e-6)
        assert sphere.dist(x, y).item() == pytest.approx(1.5 * math.pi)
        assert sphere.cdist(x, y).item() == pytest.approx(1.5 * math.pi)


@pytest.mark.parametrize("kind", [rt.Sphere, rt.Stiefel])
def test_a_step_moves_the_entries_as_far_at_any_radius(kind):
    start, gradient = kind().random(6, 3, dtype=torch.float64).detach(), torch.randn(6, 3).double()
    moves = []
    for radius in (1, 5):
        param = rt.ManifoldParameter(radius * start, kind(radius=radius))
        step_with(rt.optim.RiemannianAdam([param], lr=1e-6, fused=False), [param], [gradient])
        moves.append((param.detach() - radius * start) / 1e-6)
    assert_close(*moves, 1e-5)


def test_a_subspace_follows_a_cast_at_any_radius():
    sphere = rt.Sphere(complement=torch.ones(4, 1), radius=2).to("meta")
    assert list(sphere.state_dict()) == ["projector"]
    assert sphere._unit.projector is sphere.projector


@pytest.mark.parametrize("radius", [0, -1.0, math.inf, math.nan, "2", True, torch.ones(())])
def test_bad_radii(radius):
    for kind in (rt.Sphere, rt.Stiefel):
        with pytest.raises((TypeError, ValueError), match="radius must be"):
            kind(radius=radius)


@pytest.mark.parametrize("norm", [1e-25, 0.4, 1e25])
def test_fixed_norm_is_the_sphere_of_each_points_own_radius(norm):
    fixed, unit = rt.FixedNorm(2), Space(rt.Sphere(), (6,))
    x, y = unit.random(3), unit.random(3)
    u, v = unit.tangent(x, 2.0), unit.tangent(x)
    for name, *given in [
        ("retr", x, u),
        ("expmap", x, u),
        ("logmap", x, y),
        ("transp", x, y, v),
        ("acc", x, u),
    ]:
        found = getattr(fixed, name)(*((norm * a).float().view(3, 2, 3) for a in given))
        assert_close(found.flatten(1).double() / norm, getattr(unit.manifold, name)(*given), 1e-5)


def test_fixed_norm_between_different_norms():
    fixed, x, y = rt.FixedNorm(), torch.tensor([2.0, 0.0]), torch.tensor([0.0, 4.0])
    assert fixed.dist(x, y).isnan()
    assert fixed.logmap(x, y).isnan().all()
    assert_close(fixed.interpolate(x, y, 0.5), torch.full((2,), 3 / math.sqrt(2)), 1e-6)
    assert_close(fixed.interpolate(0 * x, y, 0.25), y / 4, 1e-6)
    with pytest.raises(ValueError, match="ndim must be"):
        rt.FixedNorm(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ndim", [1, 2])
def test_fixed_norm_leaves_a_weight_as_it_is(ndim, dtype):
    conv = torch.nn.Conv2d(2, 3, 2, dtype=dtype)
    before = conv.weight.detach().clone()
    rt.project_(rt.constrain(conv, "weight", rt.FixedNorm(ndim)))
    assert torch.equal(conv.weight, before)


@each("make", OPTIMIZERS)
def test_fixed_norm_keeps_each_norm_and_a_zero_under_weight_decay(make):
    start = torch.randn(4, 5, dtype=torch.float64) * torch.tensor([[0.0], [0.01], [1.0], [30.0]])
    param = rt.ManifoldParameter(start.clone(), rt.FixedNorm())
    optimizer = make([param], weight_decay=0.1)
    for _ in range(5):
        step_with(optimizer, [param], [torch.randn_like(start)])
    assert_close(param.detach().norm(dim=1), start.norm(dim=1))
    assert not param[0].any()
    assert (param[1:] != start[1:]).all()


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-3)])
def test_norms_do_not_drift_under_steps_near_the_rounding(dtype, bound):
    """A steady pull moves the small entries while the large ones round back, which plain rounding would add up."""
    fixed, start = rt.FixedNorm(), (0.02 * torch.randn(4, 256)).to(dtype)
    x, pull = start, 0.005 * torch.finfo(dtype).eps * torch.randn(4, 256)
    for _ in range(500):
        x = fixed.cast(fixed.retr(x.float(), fixed.proju(x.float(), pull)), dtype)
    assert (x != start).float().mean() > 0.2
    assert_close(x.double().norm(dim=1) / start.double().norm(dim=1), torch.ones(4).double(), bound / 2)
