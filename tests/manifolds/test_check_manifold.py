"""`check_manifold` on manifolds that are wrong on purpose, each in one way."""

import pytest
import torch

import riemtorch as rt
from riemtorch.linalg import dot
from tests.support.catalogue import WeightedSphere


def flawed(parent, **members):
    return type("Flawed", (parent,), members)()


def product_of(u, v, keepdim):
    return (u * (u if v is None else v)).sum(-1, keepdim=keepdim)


Sphere, Weighted, Ball = rt.Sphere, WeightedSphere, rt.PoincareBall
FLAWS = {
    "in place": ("inputs", flawed(Weighted, retr=lambda self, x, u: self.projx(x.add_(u)))),
    "creeping": ("projx", flawed(Weighted, projx=lambda _, x: x / x.norm(dim=-1, keepdim=True) ** 0.9)),
    "whole norm": ("batching", flawed(Weighted, retr=lambda self, x, u: self.projx(x + u / (1 + u.norm())))),
    "half projector": ("proju", flawed(Weighted, proju=lambda _, x, u: u - 0.5 * dot(x, u) * x)),
    "nonlinear": ("proju", flawed(Ball, proju=lambda _, x, u: u.clamp(-1, 1))),
    "negative": (
        "inner is",
        flawed(Weighted, inner=lambda _, x, u, v=None, keepdim=False: -product_of(u, v, keepdim)),
    ),
    "no keepdim": (
        "inner is",
        flawed(Weighted, inner=lambda _, x, u, v=None, keepdim=False: product_of(u, v, True)),
    ),
    "ambient gradient": ("dual", flawed(Weighted, egrad2rgrad=Weighted.proju)),
    "slightly off": ("dual", flawed(Sphere, egrad2rgrad=lambda self, x, u: 1.00001 * self.proju(x, u))),
    "doubled step": ("order", flawed(Weighted, retr=lambda self, x, u: self.projx(x + 2 * u))),
    "long step": ("order", flawed(Weighted, retr=lambda self, x, u: self.projx(x + 1.001 * u))),
    "leaves": ("order", flawed(Weighted, retr=lambda _, x, u: x + u)),
    "claims second order": ("order", flawed(Weighted, retraction_order=2)),
    "claims exactness": ("order", flawed(Sphere, retraction_order=float("inf"))),
    "no transport": ("transport", flawed(Weighted, transp=lambda _, x, y, v: v)),
    "no isometry": ("frames", flawed(Weighted, from_frame=lambda self, x, z: self.proju(x, z))),
    "chord": ("geodesics", flawed(Sphere, logmap=lambda self, x, y: self.proju(x, y - x))),
    "ambient dist": ("geodesics", flawed(Weighted, dist=lambda _, x, y: (x - y).norm(dim=-1))),
    "long logmap": ("geodesics", flawed(Weighted, logmap=lambda self, x, y: 7 * self.proju(x, y - x))),
    "ambient norm": ("inner is", flawed(Weighted, norm=lambda _, x, u, keepdim=False: u.norm(dim=-1))),
    "negative moment": ("inner is", flawed(Weighted, component_inner=lambda _, x, u, v=None: -u * u)),
    "no conjugate": ("proju", flawed(Sphere, proju=lambda _, x, u: u - dot(x, u) * x)),
    "raises": ("every operation runs", flawed(Weighted, transp=lambda _, x, y, v: v[99])),
}


@pytest.mark.parametrize(("law", "manifold"), FLAWS.values(), ids=FLAWS)
@pytest.mark.parametrize("shape", [4, (2, 5)])
def test_names_the_law_that_fails(law, manifold, shape):
    with pytest.raises(rt.BrokenLaw, match="Flawed") as caught:
        rt.check_manifold(manifold, shape)
    assert law in caught.value.law
    assert caught.value.law in str(caught.value)


@pytest.mark.parametrize("manifold", [Weighted(), Sphere(), Ball(), rt.Lorentz(), rt.Stiefel()], ids=repr)
def test_sound_manifolds_pass_in_float32_and_the_random_state_stays(manifold):
    before = torch.get_rng_state()
    rt.check_manifold(manifold, (6, 3), dtype=torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_shape_that_the_manifold_cannot_hold_is_no_broken_law():
    with pytest.raises(ValueError, match="no more columns"):
        rt.check_manifold(rt.Stiefel(), (2, 3))


def test_sharply_curved_manifolds_pass():
    rt.check_manifold(rt.Scaled(Sphere(), 0.05), 3)
    rt.check_manifold(rt.Scaled(rt.Stiefel(), 0.1), (4, 2))
    for manifold in (Ball(100.0), rt.SphereProjection(200.0), rt.Lorentz(0.001)):
        rt.check_manifold(manifold, 3, std=0.03)


def test_a_check_on_the_cpu_leaves_every_generator_as_it_was(monkeypatch):
    seeds, state = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    rt.check_manifold(rt.Sphere(), 3, device="cpu")
    assert not seeds and torch.get_rng_state().equal(state)
