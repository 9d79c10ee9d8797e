"""Constraints as data: saving them, and putting them back on a model."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import riemtorch as rt
from tests.support.catalogue import BUILT_IN, Space, WeightedSphere, assert_close, each
from tests.support.constrained_models import assert_unchanged, constrained_names, holder, network, snapshot
from tests.support.paths import FIXTURES


def through_json(model):
    return json.loads(json.dumps(rt.constraints(model), allow_nan=False, sort_keys=True))


def test_axis_and_blocks_are_passed_on_and_saved():
    model = rt.constrain(holder(torch.randn(5, 6)), "w", rt.Stiefel(radius=2.0), axis=1, blocks=3)
    for block in model["w"].detach().chunk(3, 1):
        assert_close(block.T @ block, 4 * torch.eye(2), 1e-5)
    fresh = rt.constrain(holder(model["w"] + 0.01), through_json(model))
    assert fresh["w"].manifold._stacking_key == model["w"].manifold._stacking_key
    with pytest.raises(ValueError, match="blocks=4 does not divide"):
        rt.constrain(model, "w", rt.Stiefel(), axis=1, blocks=4)


PROJECTED = torch.linspace(1, 2, 8).reshape(4, 2).cos()
SAVED = BUILT_IN | {
    "exact-sphere": Space(
        rt.SphereExact(intersection=torch.complex(PROJECTED, PROJECTED.flip(0))), (4,), True
    ),
    "exact-stiefel": Space(rt.EuclideanStiefelExact(), (4, 2)),
    "exact-ball": Space(rt.PoincareBallExact(0.3, learnable=True), (2,)),
    "exact-stereographic": Space(rt.StereographicExact(-0.3), (2,)),
    "exact-projection": Space(rt.SphereProjectionExact(0.3, learnable=True), (2,)),
    "weighted-siegel": Space(rt.UpperHalf("wsum", 2, retraction="exp"), (2, 2), True),
    "birkhoff-settings": Space(rt.BirkhoffPolytope(200, 1e-7), (3, 3)),
    "scaled-learned": Space(rt.Scaled(rt.Lorentz(0.7, learnable=True), 1.3, learnable=True), (3,)),
    "stereographic-product": Space(
        rt.StereographicProductManifold(
            (ball := rt.PoincareBall(learnable=True), 2), (rt.Scaled(ball, 2.0), 3)
        ),
        (5,),
    ),
}


@each("space", SAVED)
def test_every_manifold_comes_back_from_json(space):
    original, x = copy.deepcopy(space.manifold), space.random(2)
    with torch.no_grad():
        for param in original.parameters():
            param.sub_(0.123)
        x = original.projx(x)
    model = nn.ParameterDict({"w": rt.ManifoldParameter(x, original)})
    fresh = rt.constrain(holder(x), through_json(model))
    restored, noise = rt.manifold_of(fresh["w"]), torch.randn_like(x) / 10
    assert torch.equal(fresh["w"], x)
    assert (type(restored), repr(restored)) == (type(original), repr(original))
    assert_close(restored.state_dict(), original.state_dict(), 0)
    assert len([*restored.parameters()]) == len([*original.parameters()])
    assert torch.equal(*(m.retr(x, m.egrad2rgrad(x, noise)) for m in (restored, original)))
    assert rt.constraints(fresh) == rt.constraints(model) == through_json(model)


def test_that_covers_every_exported_manifold():
    kinds = {getattr(rt, name) for name in rt.manifolds.__all__} - {rt.Manifold, rt.Stiefel}
    covered = {type(part) for space in SAVED.values() for part in space.manifold.modules()}
    assert {kind for kind in kinds if isinstance(kind, type) and issubclass(kind, rt.Manifold)} <= covered


def learning():
    model = network()
    rt.constrain(model, "?.weight", rt.Lorentz(1.5, learnable=True))
    rt.constrain(model, "1.0.bias", rt.PoincareBall(learnable=True))
    rt.constrain(model, "1.0.weight", rt.Scaled(rt.Stiefel(), learnable=True))
    return model


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.arange(6)), torch.arange(6))
        (loss + sum(param.sin() for param in model.parameters() if not param.ndim)).backward()
        optimizer.step()
    return model


def reloaded(model):
    """As `from_pretrained` gives it: the same values in plain parameters."""
    fresh = network()
    fresh.load_state_dict(model.state_dict(), strict=False)
    return fresh


@pytest.mark.parametrize("already_constrained", [False, True])
def test_a_restored_model_resumes_exactly(already_constrained, tmp_path):
    model = learning()
    train(model, optimizer := rt.optim.RiemannianAdam(model.parameters(), lr=0.1))
    rt.save_constraints(model, tmp_path)
    fresh = reloaded(model)
    if already_constrained:
        fresh = learning()
        fresh.load_state_dict({k: v for k, v in model.state_dict().items() if v.ndim}, strict=False)
    objects = set(fresh.parameters())
    rt.load_constraints(fresh, tmp_path)
    assert objects <= set(fresh.parameters())
    assert [*dict(fresh.named_parameters())] == [*dict(model.named_parameters())]
    assert fresh[0].weight.manifold is fresh[2].weight.manifold is fresh[0].weight_manifold
    resumed = rt.optim.RiemannianAdam(fresh.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(train(fresh, resumed).state_dict(), train(model, optimizer).state_dict(), 0)
    fresh[0].weight_manifold.reset_parameters()
    assert fresh[0].weight_manifold.k.item() == pytest.approx(1.5)


def test_a_manifold_returns_to_its_place_among_its_siblings():
    model, fresh = rt.constrain(nn.Linear(3, 3), "weight", rt.Lorentz(learnable=True)), nn.Linear(3, 3)
    model.weight_manifold.requires_grad_(False)
    model.later, fresh.later = nn.Linear(1, 1), nn.Linear(1, 1)
    rt.constrain(fresh, through_json(model))
    assert [(n, p.requires_grad) for n, p in fresh.named_parameters()] == [
        (n, p.requires_grad) for n, p in model.named_parameters()
    ]
    assert rt.Lorentz().check_point_on_manifold(fresh.weight)


def test_a_layer_keeps_the_manifold_that_its_forward_uses():
    model, fresh = (rt.nn.ManifoldEmbedding(5, 3, rt.PoincareBall(c, learnable=True)) for c in (0.5, 1.0))
    ball = fresh.manifold
    rt.constrain(fresh, through_json(model))
    assert fresh.weight.manifold is fresh.manifold is ball
    assert torch.equal(ball.c, model.manifold.c)
    with pytest.raises(ValueError, match=r"manifold was saved as PoincareBall.*the model's is Lorentz"):
        rt.constrain(rt.nn.ManifoldEmbedding(5, 2, rt.Lorentz()), through_json(model))


def wrapped(model):
    model[1] = checkpoint_wrapper(model[1])
    return torch.compile(nn.DataParallel(model), backend="eager")


def test_wrappers_do_not_change_the_names():
    model = learning()
    data, fresh = rt.constraints(model), wrapped(reloaded(model))
    assert rt.constraints(wrapped(model)) == rt.constraints(rt.constrain(fresh, data)) == data
    assert len(constrained_names(rt.unconstrain(fresh, "1.0.*"))) == 2


def test_under_ddp_a_new_learned_manifold_is_refused(group_of_one):
    data = rt.constraints(nn.parallel.DistributedDataParallel(model := learning()))
    assert data == rt.constraints(model)
    fresh = nn.parallel.DistributedDataParallel(reloaded(model))
    with pytest.raises(ValueError, match="constrain, then wrap"):
        rt.constrain(fresh, data)
    with pytest.raises(ValueError, match="constrain, then wrap"):
        rt.constrain(fresh, "*.weight", rt.PoincareBall(learnable=True))
    assert not constrained_names(fresh)


def test_an_own_manifold_must_be_in_the_model():
    model = rt.constrain(learning(), "2.bias", rt.Scaled(WeightedSphere(), 2.0))
    data, fresh = through_json(model), reloaded(model)
    with pytest.raises(ValueError, match=r"2.bias: WeightedSphere is not one of riemtorch's"):
        rt.constrain(fresh, data)
    assert not constrained_names(fresh)
    rt.constrain(fresh, "2.bias", own := rt.Scaled(WeightedSphere(), 2.0))
    assert rt.constraints(rt.constrain(fresh, data)) == data
    assert fresh[2].bias.manifold is own


def test_a_subclass_does_not_pass_for_the_built_in_of_its_name():
    model = rt.constrain(nn.Linear(2, 2), "weight", type("Sphere", (rt.Sphere,), {})())
    with pytest.raises(ValueError, match="not one of riemtorch's"):
        rt.constrain(nn.Linear(2, 2), through_json(model))


def last(data):
    return data["manifolds"][data["weights"]["1.0.bias"]["manifold"]]


def learned(data):
    return next(iter(last(data)["learned"].values()))


VIEW = {
    "type": "Reshaped",
    "settings": {"outer": [6, 4], "inner_shape": [5], "transposed": False, "axis": 0, "blocks": 1},
    "parts": [0],
}
DAMAGE = {
    "other-data": (lambda d: d.pop("format"), "not a result of"),
    "newer": (lambda d: d.update(version=2), "upgrade riemtorch"),
    "no-weights": (lambda d: d.pop("weights"), "lacks 'weights'"),
    "entry": (lambda d: d["weights"].update({"2.weight": 3}), "must be a dict"),
    "place": (lambda d: d["weights"]["2.weight"].update(manifold=-1), "refers to manifold -1"),
    "cycle": (lambda d: d["manifolds"][0].update(parts=[0]), "refers to manifold 0"),
    "name": (lambda d: d["weights"].update({"3.weight": d["weights"]["2.weight"]}), "no parameter.*nearest"),
    "shape": (lambda d: d["weights"]["2.weight"].update(shape=[4, 6]), r"saved with \(4, 6\)"),
    "module": (lambda d: d["submodules"].update({"7.m": {"manifold": 0, "position": 0}}), "no module '7'"),
    "taken": (
        lambda d: d["submodules"].update({"0.forward": {"manifold": 0, "position": 0}}),
        "the model's is",
    ),
    "type": (lambda d: last(d).update(type="collections.Counter"), "no manifold 'collections"),
    "function": (lambda d: last(d).update(type="frechet_mean"), "no manifold 'frechet"),
    "setting": (lambda d: last(d)["settings"].update(retraction="qr"), "malformed.*retraction"),
    "lost-setting": (lambda d: last(d)["settings"].pop("retraction"), "malformed"),
    "unknown-entry": (lambda d: last(d).update(extra=1), "unknown entries"),
    "lost-value": (lambda d: last(d).pop("learned"), "learns"),
    "view": (
        lambda d: (
            d["manifolds"].append(VIEW) or d["weights"]["2.weight"].update(manifold=len(d["manifolds"]) - 1)
        ),
        "Reshaped is malformed",
    ),
    "nan": (lambda d: learned(d).update(values=float("nan")), "NaN"),
    "text": (lambda d: learned(d).update(values=["1"]), "malformed"),
    "vector": (lambda d: learned(d).update(values=[1.0, 2.0]), "another shape"),
    "dtype": (lambda d: learned(d).update(dtype="load"), "dtype must be"),
    "projector": (lambda d: last(d).update(projector={"dtype": "float32", "values": [[2.0]]}), "projector"),
}


@each("damage, message", DAMAGE)
def test_bad_data_is_refused_and_changes_nothing(damage, message):
    data, model = (
        through_json(learning()),
        rt.constrain(network(), "0.weight", rt.Lorentz(3.0, learnable=True)),
    )
    damage(data)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        rt.constrain(model, data)
    assert_unchanged(model, before)


def test_a_tie_cannot_take_two_manifolds():
    model, tied = rt.constrain(learning(), "2.weight", rt.Sphere()), network()
    tied[2].weight = tied[0].weight
    with pytest.raises(ValueError, match="is tied to"):
        rt.constrain(tied, through_json(model))


def test_loading_refuses_other_weights_and_damaged_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="save_constraints"):
        rt.load_constraints(network(), tmp_path)
    rt.save_constraints(model := learning(), tmp_path)
    before = snapshot(other := network())
    with pytest.raises(ValueError, match="project=True"):
        rt.load_constraints(other, tmp_path)
    assert_unchanged(other, before)
    assert constrained_names(rt.load_constraints(other, tmp_path, project=True)) == constrained_names(model)
    (file,) = tmp_path.iterdir()
    file.write_text(file.read_text()[:100])
    with pytest.raises(ValueError, match="not valid JSON"):
        rt.load_constraints(other, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_weights_may_have_passed_through_half_precision(dtype, tmp_path):
    rt.save_constraints(model := learning(), tmp_path)
    half = reloaded(model).to(dtype)
    wide, values = copy.deepcopy(half).float(), copy.deepcopy(half.state_dict())
    rt.load_constraints(half, tmp_path)
    assert_close({name: half.state_dict()[name] for name in values}, values, 0)
    assert torch.equal(half[0].weight_manifold.k, model[0].weight_manifold.k)
    square = rt.load_constraints(wide, tmp_path)[1][0].weight.detach()
    assert_close(square.T @ square, torch.eye(4), 1e-6)


def test_a_model_on_the_meta_device_takes_constraints():
    model = learning()
    with torch.device("meta"):
        fresh = rt.constrain(network(), rt.constraints(model))
    fresh.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert rt.constraints(fresh) == rt.constraints(model)


def test_format_1_still_opens():
    """The file is never written again. Its weights are those of `network`, with more beside them."""
    data = json.loads((FIXTURES / "constraints_v1.json").read_text())
    model = network()
    model.extra = nn.ParameterDict(
        {"heads": torch.randn(3, 4), "mixed": torch.randn(2, 7), "free": torch.randn(2, 2)}
    )
    rt.constrain(model, data)
    assert model[0].weight.manifold is model[2].weight.manifold is model[0].weight_manifold
    assert model[0].weight_manifold.k.item() == pytest.approx(1.75)
    assert rt.Lorentz(1.75).check_point_on_manifold(model[2].weight)
    heads, mixed = model.extra["heads"].detach(), model.extra["mixed"].detach()
    for block in heads.chunk(2, 1):
        assert_close(block.T @ block, 4 * torch.eye(2), 1e-5)
    assert_close(mixed[:, :3].sum(1), torch.zeros(2), 1e-6)
    assert_close(mixed[:, :3].norm(dim=1), torch.ones(2), 1e-6)
    assert model.extra["free"].manifold._stacking_key == rt.FixedNorm(ndim=2)._stacking_key
