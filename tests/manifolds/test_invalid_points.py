"""Points outside their set give NaN or an error, and points that are merely rounded do not."""

import numpy as np
import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import SPACES, assert_close, each, every_space_with
from tests.support.singular import singular_by_luck

SPD, SO = rt.SymmetricPositiveDefinite, rt.SpecialOrthogonal()
REFLECTION = torch.tensor([1.0, 1, -1]).diag()
FLAWS = {"long": lambda x: 1.5 * x, "zero": lambda x: 0 * x, "nan": lambda x: x * torch.nan}


def assert_nan_for_the_second(manifold, good, bad):
    both = torch.stack([good, bad])
    for pair in ((good.expand_as(both), both), (both, good.expand_as(both)), (both, both)):
        for name in ("dist", "dist2", "logmap"):
            assert getattr(manifold, name)(*pair).reshape(2, -1).isnan().any(1).tolist() == [False, True], (
                name
            )
    assert manifold.cdist(both, both).isnan().tolist() == [[False, True], [True, True]]


@each("manifold", {"plain": SO, "scaled": rt.Scaled(SO, 2.0)})
def test_a_reflection_is_at_no_distance(manifold):
    assert_nan_for_the_second(manifold, torch.eye(3), REFLECTION)
    x = torch.eye(3, requires_grad=True)
    assert torch.autograd.grad(manifold.dist2(x, REFLECTION), x)[0].isnan().all()


@each("flaw", FLAWS)
@each(
    "space",
    {
        name: SPACES[name]
        for name in ("special-orthogonal", "unitary", "stiefel-square-exp", "grassmann", "oblique")
    },
)
def test_columns_that_are_not_unit_vectors_give_nan(space, flaw):
    x = space.random(dtype=torch.float32)
    assert_nan_for_the_second(space.manifold, x, flaw(x))


INVALID = {
    "singular": (SPD(), lambda: singular_by_luck(20, 4), "not positive definite.*projx"),
    "singular-lem": (SPD("LEM"), lambda: singular_by_luck(20, 3, torch.float64), "singular.*projx"),
    "indefinite-half": (SPD(), lambda: REFLECTION[None].bfloat16(), "not positive definite.*projx"),
    "ball": (rt.PoincareBall(), lambda: torch.tensor([[0.1, 0], [1.001, 0]]), "not on Poincare.*projx"),
    "ball-half": (rt.PoincareBall(), lambda: torch.ones(2, 3).half(), "not on Poincare.*projx"),
    "sphere": (rt.Sphere(), lambda: torch.ones(2, 3), "not on Sphere.*projx"),
    "simplex": (rt.Simplex(), lambda: torch.tensor([[1.5, -0.5]]), "not on Simplex.*projx"),
    "reflections": (SO, lambda: REFLECTION.expand(2, 3, 3), "determinant is negative.*projx"),
    "components": (rt.Stiefel(), lambda: torch.stack([REFLECTION, torch.eye(3)]), "opposite determinants"),
    "factor": (rt.PSDFixedRank(3, 2), lambda: torch.ones(2, 3, 2), "full rank.*projx"),
    "product": (
        rt.ProductManifold((rt.PoincareBall(), 2)),
        lambda: torch.ones(2, 2),
        "factor 0 of the product.*not on PoincareBall.*projx",
    ),
    "nan": (rt.Euclidean(), lambda: torch.tensor([1, torch.nan]), "NaN.*Leave those out"),
}


@each("manifold,points,message", INVALID)
def test_the_mean_names_the_cause_and_the_remedy(manifold, points, message):
    with pytest.raises(ValueError, match=message):
        rt.frechet_mean(manifold, points())


@pytest.mark.thinned
@every_space_with("expmap", "logmap")
@pytest.mark.parametrize(
    ("narrow", "given"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32), (torch.float32, torch.float64)],
    ids=str,
)
def test_rounded_points_have_a_mean(space, narrow, given):
    x = space.random().expand(3, *space.point)
    points = space.manifold.expmap(x, space.tangent(x, 0.2)).detach()
    if space.complex:
        narrow, given = torch.complex64, torch.complex128
    with torch.no_grad():
        mean, exact = (rt.frechet_mean(space.manifold, p) for p in (points.to(narrow).to(given), points))
    assert_close(space.invariant(mean.to(exact)), space.invariant(exact), 8 * torch.finfo(narrow).eps)


def test_points_that_half_precision_has_rounded_out_of_an_open_set_have_a_mean():
    flat = torch.tensor([[1.0, 0.9999], [0.9999, 1.0]])
    for manifold, point in ((SPD(), flat), (rt.PoincareBall(), torch.tensor([0.9999, 0]))):
        points = torch.stack([point, point]).bfloat16()
        assert not manifold.check_point_on_manifold(points)
        assert_close(rt.frechet_mean(manifold, points).float(), point, 0.05)


@pytest.mark.parametrize("learnable", [False, True])
def test_a_vector_outside_the_ball_gives_no_plausible_answer(learnable):
    ball, outside, inside = (
        rt.PoincareBall(learnable=learnable),
        torch.tensor([1.2, 0.3]),
        torch.tensor([0.1, 0.2]),
    )
    binary = ("expmap", "logmap", "dist", "inner", "norm", "mobius_add", "mobius_coadd", "transp0")
    results = [getattr(ball, name)(outside, inside) for name in binary]
    results += [getattr(ball, name)(outside, inside, inside) for name in ("transp", "dist2plane", "gyration")]
    results += [ball.lambda_x(outside), ball.logmap0(outside), rt.Lorentz().from_poincare(outside)]
    assert all(result.isnan().all() for result in results)


@pytest.mark.parametrize("manifold", [rt.Lorentz(), rt.PoincareBall(), rt.Sphere()], ids=repr)
def test_a_numpy_array_is_named_as_the_cause(manifold):
    point = manifold.random(3)
    with pytest.raises(TypeError, match=r"dist takes tensors.*torch\.as_tensor"):
        manifold.dist(point, np.asarray(point))
