"""A fixed curvature reads as a tensor, and a manifold may hold a batch of curvatures."""

import copy
import io
import json
import math

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import DENSE_ONLY, OPTIMIZERS, VARIANTS, assert_close, each, sparse_rows

NUMBERS = {
    rt.PoincareBall: [0.3, 1.0, 2.5],
    rt.Stereographic: [-0.7, 0.0, 0.4],
    rt.SphereProjection: [0.3, 1.0, 2.5],
    rt.Lorentz: [0.3, 1.0, 2.5],
}
every_kind = each("kind", {kind.__name__: kind for kind in NUMBERS})
fixed_and_learned = each("learnable", {"fixed": False, "learned": True})


def batch(kind, learnable=False, axes=2):
    return kind(torch.tensor(NUMBERS[kind], dtype=torch.float64).view(3, *[1] * (axes - 1)), learnable)


def stored(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_it_is_a_tensor_that_neither_promotes_nor_rounds(dtype):
    ball, space, x = rt.PoincareBall(0.3).half(), rt.Lorentz(0.3), torch.rand(3, 2, dtype=dtype)
    assert all(isinstance(value, torch.Tensor) for value in (ball.c, ball.k, ball.radius, space.k))
    assert float(ball.c) == 0.3 and f"{ball.k:.2f}" == "-0.30" and ball.radius.item() == 0.3**-0.5
    for root in (ball.c.sqrt(), ball.c**0.5, torch.sqrt(space.k), (-ball.k).sqrt(), 1 / ball.radius):
        assert_close(x * root, x * math.sqrt(0.3), 2 * torch.finfo(dtype).eps)
    balls = batch(rt.PoincareBall).to(dtype)
    assert torch.equal(balls.c[:, 0], torch.tensor(NUMBERS[rt.PoincareBall], dtype=dtype))
    assert balls.double().c[0] == 0.3


WRITES = {
    "fill": lambda ball: ball.k.fill_(-1),
    "assign-data": lambda ball: setattr(ball.c, "data", torch.tensor(2.0)),
    "clamp-data": lambda ball: ball.radius.data.clamp_(max=1),
    "unfreeze": lambda ball: ball.isp_c.requires_grad_(),
}


@each("write", WRITES)
def test_a_write_is_reported_at_the_next_use(write):
    for ball in (rt.PoincareBall(0.3), batch(rt.PoincareBall)):
        for use in (lambda ball: ball.dist0(torch.zeros(3, 2)), lambda ball: ball.c, nn.Module.state_dict):
            write(ball)
            with pytest.raises(RuntimeError, match="is fixed"):
                use(ball)
        ball.c.sqrt().clamp_(max=0.1), ball.c.clone().zero_()
        assert ball.c.flatten()[0] == 0.3


def test_a_model_that_reads_or_keeps_it_compiles_whole_and_exports():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.ball, self.spaces = rt.PoincareBall(0.3), batch(rt.Lorentz).float()
            self.kept = self.ball.c**0.5

        def forward(self, x):
            scaled = self.kept * x * torch.sqrt(self.spaces.k) / self.ball.radius + self.ball.c.sqrt()
            return self.spaces.dist0(scaled * float(self.ball.c))

    model, x = Model(), torch.rand(3, 2, requires_grad=True)
    # float() needs this, which fullgraph=True implies in later versions.
    with torch._dynamo.config.patch({"capture_scalar_outputs": True} if torch.__version__ < "2.11" else {}):
        assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x), 1e-6)
    assert_close(torch.export.export(model, (x,)).module()(x), model(x), 1e-6)


def test_equal_curvatures_share_a_geometry_and_a_subclass_keeps_its_record():
    class Own(rt.PoincareBall):
        settings = ("c", "k")

    assert (
        len(
            {
                kind(c)._stacking_key
                for kind in (rt.PoincareBall, Own)
                for c in (0.3, torch.tensor([0.5]), 0.3, 0.5)
            }
        )
        == 4
    )
    assert repr(Own(0.3)) == "Own(c=0.3, k=-0.3)"
    assert '"settings": {"c": 0.3, "k": -0.3}' in json.dumps(
        rt.constraints(rt.constrain(nn.Linear(2, 2), "weight", Own(0.3)))
    )


@every_kind
@fixed_and_learned
def test_operations_equal_those_of_each_manifold(kind, learnable, in_float64):
    spaces, each_one = batch(kind, learnable, axes=3), [kind(number) for number in NUMBERS[kind]]
    x, y = spaces.random(2, 3, 3, 4, std=0.4).detach()
    u = spaces.proju(x, torch.randn_like(x) / 4)
    spaces.assert_check_point_on_manifold(x)
    calls = {
        "cdist": (x, y),
        "dist": (x, y),
        "retr": (x, u),
        "transp": (x, y, u),
        "acc": (x, u),
        "to_frame": (x, u),
    }
    for name, arguments in calls.items():
        want = [getattr(one, name)(*(value[i] for value in arguments)) for i, one in enumerate(each_one)]
        assert_close(getattr(spaces, name)(*arguments), torch.stack(want))
    assert_close(spaces.logmap(x.mT, y.mT, dim=1), spaces.logmap(x, y).mT)
    if learnable:
        (own,) = spaces.parameters()
        slopes = [
            torch.autograd.grad(d.sum(), own)[0]
            for d in (spaces.cdist(x, y), spaces.dist(x.movedim(1, 0)[:, :, None], y))
        ]
        assert_close(*slopes, 1e-9)


def trained(spaces, starts, targets, make, steps=3):
    params = [rt.ManifoldParameter(start.clone(), spaces) for start in starts]
    optimizer = make(params)

    def closure():
        optimizer.zero_grad()
        loss = sum(spaces.dist2(param, target).sum() for param, target in zip(params, targets, strict=True))
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return torch.stack(params).detach()


POINTWISE = {
    "sgd": lambda params: rt.optim.RiemannianSGD(params, lr=0.1, momentum=0.9, stabilize=2, fused=False),
    "adam": lambda params: rt.optim.RiemannianAdam(
        params, lr=0.1, weight_decay=0.1, decoupled_weight_decay=True, fused=False
    ),
    "torch-adamw": lambda params: torch.optim.AdamW(params, lr=0.1),
}


@each("make", POINTWISE)
@every_kind
def test_each_row_steps_as_on_its_own_manifold(kind, make, in_float64):
    spaces = batch(kind)
    starts, targets = spaces.random(
        2, 3, 3, 3, std=0.4
    ).detach()  # as many parameters as rows and coordinates
    want = [trained(kind(k), starts[:, i], targets[:, i], make) for i, k in enumerate(NUMBERS[kind])]
    assert_close(trained(spaces, starts, targets, make), torch.stack(want, 1), 1e-9)


@each(
    "make",
    {
        name: make
        for name, make in (OPTIMIZERS | DENSE_ONLY).items()
        if name not in {*VARIANTS, *POINTWISE} or name in DENSE_ONLY
    },
)
def test_every_rule_steps_as_on_one_curvature_if_all_are_equal(make, in_float64):
    one, spaces = rt.Lorentz(0.6), rt.Lorentz(torch.full((3, 1), 0.6))
    starts, targets = one.random(2, 2, 3, 4).detach()
    results = []
    for manifold in (one, spaces):
        torch.manual_seed(1)
        results.append(trained(manifold, starts, targets, make))
    assert_close(*results, 1e-6)


@each("kind", {"ball": rt.PoincareBall, "lorentz": rt.Lorentz})
def test_a_solver_finds_each_row_s_target(kind, in_float64):
    starts, targets = batch(kind).random(2, 1, 3, 3).detach()
    assert_close(trained(batch(kind), starts, targets, rt.optim.RiemannianLBFGS, steps=20), targets, 1e-6)


def test_a_sampler_moves_as_on_one_curvature_if_all_are_equal(in_float64):
    start, results = rt.PoincareBall(0.6).random(3, 2).detach(), []
    for ball in (rt.PoincareBall(0.6), rt.PoincareBall(torch.full((3, 1), 0.6))):
        torch.manual_seed(1)
        x = rt.ManifoldParameter(start.clone(), ball)
        rt.samplers.RSGLD([x]).step(lambda ball=ball, x=x: -ball.dist0(x).square().sum())
        results.append(x.detach())
    assert not torch.equal(results[0], start)
    assert_close(*results)


def test_learned_curvatures_are_recovered_and_points_follow(in_float64):
    truth, spaces = batch(rt.Lorentz), rt.Lorentz(torch.ones(3, 1), learnable=True)
    x, frozen = (
        truth.random(3, 4, std=2.0).detach(),
        rt.ManifoldParameter(spaces.random(3, 4), requires_grad=False),
    )
    optimizer = torch.optim.LBFGS(
        spaces.parameters(), max_iter=100, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = (spaces.dist0(x) - truth.dist0(x)).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_close(spaces.k, truth.k, 1e-4)
    spaces.assert_check_point_on_manifold(frozen)
    with pytest.raises(ValueError, match="curvature or scale"):
        rt.samplers.RSGLD(spaces.parameters()).step(lambda: spaces.k.sum())


@each("make", {"ours": rt.optim.RiemannianSGD, "torch": torch.optim.SGD})
def test_sparse_rows_keep_their_curvatures_or_are_refused(make, in_float64):
    spaces = batch(rt.PoincareBall)
    table = rt.nn.ManifoldEmbedding(5, (3, 2), spaces, sparse=True, init_std=0.5)
    dense = rt.ManifoldParameter(table.weight.detach().clone(), spaces)
    table(torch.tensor([4, 0, 2])).sum().backward()
    dense.grad = table.weight.grad.to_dense()
    make([table.weight, dense], lr=0.1).step()
    assert_close(table.weight.detach(), dense.detach())
    rows = rt.ManifoldParameter(spaces.random(3, 2))
    rows.grad = sparse_rows([1], torch.ones(1, 2), (3, 2))
    with pytest.raises(ValueError, match="use a dense gradient"):
        make([rows], lr=0.1).step()


@every_kind
@fixed_and_learned
def test_a_batch_is_stored_whole(kind, learnable):
    spaces = batch(kind, learnable)
    want, other = spaces.k.detach().double(), kind(torch.ones(3, 1), learnable)
    before = other._stacking_key
    other.load_state_dict(stored(spaces.state_dict()))
    assert learnable or other._stacking_key != before
    record = json.loads(json.dumps(rt.constraints(rt.constrain(nn.Linear(4, 3), "weight", spaces))))
    restored = rt.manifold_of(rt.constrain(nn.Linear(4, 3), record).weight)
    for twin in (other, restored, stored(spaces), copy.deepcopy(spaces).float()):
        assert_close(twin.double().k.detach(), want, 1e-6 if learnable else 1e-14)
        assert twin.learnable == learnable and "(3, 1)" in repr(twin)
    for unlike in (kind(1.0, learnable), kind(torch.ones(2, 1), learnable)):
        with pytest.raises(RuntimeError, match=r"shape|size"):
            unlike.load_state_dict(spaces.state_dict())


def test_what_would_part_points_from_their_curvatures_is_refused():
    spaces = batch(rt.PoincareBall)
    x = spaces.random(3, 3)
    for message, call in [
        ("size 1 along the axis", lambda: rt.PoincareBall(torch.ones(3))),
        ("positive, finite", lambda: rt.PoincareBall([[1.0], [0.0]])),
        ("one positive, finite number;", lambda: rt.Scaled(rt.Sphere(), torch.ones(3, 1))),
        ("must expand to theirs", lambda: rt.ManifoldParameter(torch.zeros(3), spaces)),
        ("must expand to theirs", lambda: rt.nn.ManifoldEmbedding(3, 3, spaces)),
        ("cannot vary along them", lambda: spaces.cdist(x, x)),
        ("has a batch", lambda: rt.frechet_mean(spaces, x)),
        ("has a batch", lambda: rt.Scaled(spaces)),
        ("has a batch", lambda: rt.ProductManifold((spaces, (3, 3)))),
        ("has a batch", lambda: rt.constrain(nn.Conv1d(3, 3, 3), "weight", spaces)),
        ("has a batch", lambda: rt.nn.Centroid(spaces)),
        ("has a batch", lambda: rt.nn.EntailmentCones(spaces)),
        ("has a batch", lambda: rt.nn.ManifoldBatchNorm((3, 3), spaces)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
