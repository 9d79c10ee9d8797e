"""A parameter's manifold outlives every way of copying, moving and wrapping its module."""

import copy
import io
import pickle
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune

import riemtorch as rt
from riemtorch import torch_private
from riemtorch.manifolds.siegel.vvd_metrics import SiegelMetricType
from riemtorch.manifolds.spd import SPDMetric
from riemtorch.tensors.shards import whole
from riemtorch.torch_private import step_is_watched
from tests.support.catalogue import BUILT_IN, OPTIMIZERS, WeightedSphere, assert_close, each, every_optimizer
from tests.support.processes import run_script

SUBSPACE = torch.tensor([[1.0], [2.0], [0.0], [1.0]])


class Model(nn.Module):
    """A reshaped manifold, a learned one, one with a buffer, both containers, and a plain bias."""

    def __init__(self):
        super().__init__()
        self.wide = rt.constrain(nn.Linear(4, 2), "weight", rt.Stiefel())
        self.table = rt.constrain(nn.Embedding(6, 4), "weight", rt.Lorentz(k=1.5, learnable=True))
        self.sphere = rt.Sphere(complement=SUBSPACE)
        self.listed = nn.ParameterList([rt.ManifoldParameter(torch.randn(2, 4), self.sphere)])
        self.named = nn.ParameterDict({"ball": rt.ManifoldParameter(torch.rand(2, 4) / 4, rt.PoincareBall())})
        if not self.wide.weight.is_meta:
            self.listed[0].proj_()

    def forward(self, rows):
        x = self.table(rows)
        spread = self.table.weight.manifold.dist2(x[0], x[1])
        return self.wide(x).sin().mean() + (self.listed[0] * self.named["ball"]).sum() + spread / 10


ROWS = torch.tensor([0, 3, 4])


def labels(model):
    return {name: repr(rt.manifold_of(param)) for name, param in model.named_parameters()}


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(ROWS).backward()
        optimizer.step()
    return model.state_dict()


def assert_on_manifolds(model):
    for param in filter(lambda p: rt.manifold_of(p) is not None, model.parameters()):
        param.manifold.assert_check_point_on_manifold(whole(param))


def reloaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, **options)


def on_meta():
    with torch.device("meta"):
        return Model()


def loaded(target, state, **options):
    target.load_state_dict(state, **options)
    return target


@contextmanager
def conversion(flag):
    setter = getattr(torch.__future__, f"set_{flag}_module_params_on_conversion", lambda _: None)
    setter(True)
    try:
        yield
    finally:
        setter(False)


every_flag = pytest.mark.parametrize("flag", ["default", "swap", "overwrite"])

WAYS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "save": partial(reloaded, weights_only=False),
    "cast": lambda m: m.double().float(),
    "idle-cast": lambda m: m.float().cpu(),
    "load": lambda m: loaded(Model(), m.state_dict()),
    "assign": lambda m: loaded(on_meta(), m.state_dict(), assign=True),
    "assign-parameters": lambda m: loaded(
        on_meta(), reloaded(m.state_dict(keep_vars=True), weights_only=True), assign=True
    ),
    "safetensors": lambda m: loaded(
        on_meta(), safetensors.torch.load(safetensors.torch.save(m.state_dict())), assign=True
    ),
    "to-empty": lambda m: loaded(on_meta().to_empty(device="cpu"), m.state_dict()),
    "through-meta": lambda m: loaded(copy.deepcopy(m).to("meta").to_empty(device="cpu"), m.state_dict()),
    "pickle-to-empty": lambda m: loaded(pickle.loads(pickle.dumps(m)).to_empty(device="cpu"), m.state_dict()),
}


def fresh():
    torch.manual_seed(1)
    return Model()


@each("way", WAYS)
@every_flag
def test_the_manifold_survives(way, flag):
    expected, model = fresh(), fresh()
    with conversion(flag):
        model = way(model)
    assert type(model.wide.weight) is rt.ManifoldParameter  # before anything lists the parameters
    assert type(model.wide.bias) is nn.Parameter
    assert labels(model) == labels(expected)
    assert model.table.weight.manifold is model.table.weight_manifold
    assert model.listed[0].manifold is model.sphere
    sgd = OPTIMIZERS["sgd"]
    assert_close(train(model, sgd(model.parameters())), train(expected, sgd(expected.parameters())), 0)
    assert_on_manifolds(model)


@every_optimizer
def test_every_optimizer_steps_a_survivor_as_it_does_the_original(make):
    expected, model = fresh(), fresh()
    for flag in ("default", "swap", "overwrite"):
        with conversion(flag):
            for name in WAYS if flag == "default" else ("cast", "assign", "to-empty"):
                model = WAYS[name](model)
    results = []
    for each_model in (model, expected):
        torch.manual_seed(2)
        results.append(train(each_model, make(each_model.parameters())))
    assert_close(*results, 0)
    assert_on_manifolds(model)


@every_optimizer
def test_a_model_and_its_optimizer_are_copied_together(make):
    model = Model()
    optimizer = make(model.parameters())
    train(model, optimizer, 1)
    twins = copy.deepcopy((model, optimizer))
    assert_close(train(*twins), train(model, optimizer), 0)
    assert_on_manifolds(twins[0])


def test_an_optimizer_outlives_a_swap():
    model, expected = fresh(), fresh().double()
    optimizer = rt.optim.RiemannianSGD(model.parameters(), lr=0.1)
    with conversion("swap"):
        rt.project_(model.double())
    rt.project_(expected)
    assert_close(
        train(model, optimizer), train(expected, rt.optim.RiemannianSGD(expected.parameters(), 0.1)), 0
    )


def test_a_failed_conversion_keeps_the_manifold():
    layer = rt.constrain(nn.Linear(3, 3), "weight", rt.Sphere())
    loss = layer(torch.ones(3, requires_grad=True)).sum()
    with conversion("swap"), pytest.raises(RuntimeError, match="swap"):
        layer.double()
    assert rt.ismanifold(rt.manifold_of(layer.weight), rt.Sphere)
    del loss


SAVED = {name: (space.manifold, space.random(2)) for name, space in BUILT_IN.items()} | {
    name: (manifold, manifold.random(*shape).detach())
    for name, (manifold, shape) in {
        "weighted-siegel": (rt.UpperHalf(SiegelMetricType.WEIGHTED_SUM, rank=2), (2, 2)),
        "spd-enum": (rt.SymmetricPositiveDefinite(SPDMetric.LEM), (2, 2)),
        "stereographic-product": (rt.StereographicProductManifold((rt.PoincareBallExact(), 2)), (2,)),
        "scaled-learnable": (rt.Scaled(rt.SphereExact(), 2.0, learnable=True), (3,)),
    }.items()
}


@each("saved", SAVED)
def test_parameters_load_with_weights_only(saved):
    manifold, x = saved
    param, tensor = reloaded(
        [rt.ManifoldParameter(x, manifold), rt.ManifoldTensor(x, manifold)], weights_only=True
    )
    assert (type(param), type(tensor)) == (rt.ManifoldParameter, rt.ManifoldTensor)
    assert param.manifold is tensor.manifold
    assert repr(param.manifold) == repr(manifold)
    assert torch.equal(param, x)
    u = torch.randn_like(x)
    assert torch.equal(param.manifold.egrad2rgrad(x, u), manifold.egrad2rgrad(x, u))


def test_only_our_own_classes_are_admitted_to_safe_loading():
    param = rt.ManifoldParameter(torch.ones(1), WeightedSphere())
    for refused in (param, nn.ModuleList(), slice(1)):
        with pytest.raises(pickle.UnpicklingError):
            reloaded(refused, weights_only=True)
    with torch.serialization.safe_globals([WeightedSphere]):
        assert isinstance(reloaded(param, weights_only=True).manifold, WeightedSphere)


def test_a_new_process_that_loads_a_module_keeps_its_manifold(tmp_path):
    torch.save(rt.constrain(nn.Linear(3, 2), "weight", rt.Sphere()), tmp_path / "layer.pt")
    code = (
        "import sys, torch; layer = torch.load(sys.argv[1], weights_only=False)\n"
        "layer.load_state_dict(torch.nn.Linear(3, 2).state_dict(), assign=True); print(layer.weight.manifold)"
    )
    assert run_script(code, tmp_path / "layer.pt").startswith("Sphere")


def initialise(model):
    for param in model.parameters():
        nn.init.normal_(param)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return rt.project_(model)


def test_a_model_is_built_on_meta_and_initialised_later():
    model = on_meta()
    with pytest.raises(ValueError, match=r"Model\.wide\.weight: it is on the meta device"):
        rt.project_(model)
    model.to_empty(device="cpu").sphere.projector.fill_(torch.nan)
    assert initialise(model) is model
    assert labels(model) == labels(Model())
    assert_on_manifolds(model)
    assert_close(model.table.weight_manifold.k, torch.tensor(1.5), 1e-6)
    assert_close(model.listed[0] @ SUBSPACE, torch.zeros(2, 1), 1e-6)


def test_manifolds_that_compute_in_their_constructors_are_built_on_meta():
    with torch.device("meta"):
        product = rt.ProductManifold((rt.Sphere(), 3), (rt.Scaled(rt.Lorentz(2.0, learnable=True), 2.0), 3))
        layer = rt.constrain(nn.Embedding(4, 6), "weight", product)
        layer.siegel = rt.UpperHalf("wsum", rank=2)
        with pytest.raises(ValueError, match="meta device"):
            rt.Sphere(complement=torch.ones(3, 1))
    weight = initialise(layer.to_empty(device="cpu")).weight
    assert_close(weight[:, 3] ** 2 - weight[:, 4:].square().sum(-1), torch.full((4,), 2.0), 1e-5)
    assert [p.tolist() for p in layer.siegel.parameters()] == [[[1, 1]]]


def test_a_refused_projection_changes_nothing():
    model = Model()
    with torch.no_grad():
        model.wide.weight.mul_(2)
        model.named["ball"][0, 0] = torch.nan
    before = model.wide.weight.clone()
    with pytest.raises(ValueError, match=r"named\.ball: it holds NaN"):
        rt.project_(model)
    assert torch.equal(model.wide.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_projection_ignores_autocast_and_works_in_float32(dtype):
    layer = rt.constrain(nn.Linear(3, 5), "weight", rt.Stiefel()).to(dtype)
    u, _, vh = torch.linalg.svd(nn.init.normal_(layer.weight).float(), full_matrices=False)
    with torch.autocast("cpu"):
        rt.project_(layer)
    assert_close(layer.weight.float(), u @ vh, max(1e-5, torch.finfo(dtype).eps))


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


@every_flag
def test_every_holder_of_a_tied_weight_keeps_the_manifold(flag):
    model = rt.constrain(tied(), "0.weight", space := rt.Lorentz(learnable=True))
    state = copy.deepcopy(model.state_dict())
    with conversion(flag):
        assert (model.double()[0].weight is model[1].weight) == (flag != "overwrite")  # as for plain ones
        assert model[0].weight.manifold is model[1].weight.manifold is space
        model.to("meta").load_state_dict(state, assign=True)
    assert model[0].weight.manifold is model[1].weight.manifold is space


def test_a_tie_that_constrain_could_not_see():
    model = tied()
    rt.constrain(model[0], "weight", space := rt.Sphere())
    with conversion("swap"):
        assert rt.manifold_of(next(model.to_empty(device="cpu").parameters())) is space
        assert rt.remember_manifolds(model).double()[1].weight.manifold is space
    assert model.to("meta")[1].weight.manifold is space


def test_a_module_pickled_with_no_table():
    old = nn.Linear(3, 2)
    old._parameters["weight"] = rt.ManifoldParameter(rt.Sphere().random(2, 3))
    layer = pickle.loads(pickle.dumps(old))
    assert type(layer._parameters) is dict
    assert rt.ismanifold(rt.remember_manifolds(layer).to("meta").weight.manifold, rt.Sphere)


def test_modules_with_no_manifold_are_untouched():
    model = rt.constrain(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "0.weight", rt.Sphere())
    for module in (model, model[1]):
        assert type(module._parameters) is dict
        assert not module._load_state_dict_pre_hooks
        assert not module._load_state_dict_post_hooks
    assert b"riemtorch" not in pickle.dumps(model[1])


def test_assignment():
    layer = rt.constrain(nn.Linear(3, 2), "weight", sphere := rt.Sphere())
    layer.weight = None
    layer.weight = bigger = nn.Parameter(torch.ones(5, 3))
    assert layer.weight is bigger
    assert bigger.manifold is sphere
    layer.weight = rt.ManifoldParameter(torch.zeros(2, 3), ball := rt.PoincareBall())
    assert layer.to("meta").weight.manifold is ball
    del layer.weight
    layer.weight = nn.Parameter(torch.ones(2, 3))
    assert rt.manifold_of(layer.weight) is None


@pytest.mark.parametrize(
    ("param", "error"),
    [
        (nn.Parameter(torch.ones(3)), ValueError),
        (nn.Parameter(torch.ones(3, 2, dtype=torch.int8), requires_grad=False), TypeError),
        (nn.UninitializedParameter(), ValueError),
    ],
    ids=["shape", "dtype", "lazy"],
)
def test_a_parameter_that_holds_no_points_is_refused_until_the_constraint_is_removed(param, error):
    layer = rt.constrain(nn.Linear(2, 3), "weight", rt.Stiefel())
    weight = layer.weight
    with pytest.raises(error, match=r"Linear\.weight is constrained.*unconstrain"):
        layer.weight = param
    assert layer.weight is weight
    rt.unconstrain(layer, "weight").weight = param
    assert rt.manifold_of(layer.weight) is None


def test_a_removed_constraint_stays_removed():
    model = rt.constrain(tied(), "0.weight", rt.Lorentz(learnable=True))
    weight = model[0].weight
    rt.unconstrain(model, "1.weight")
    assert model[0].weight is weight
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    assert set(labels(model.to("meta")).values()) == {"None"}


def test_the_constraint_follows_a_parametrized_or_pruned_weight():
    layer = rt.constrain(nn.Linear(3, 2), "weight", sphere := rt.Sphere())
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    twin = copy.deepcopy(layer).to("meta")
    assert rt.ismanifold(twin.parametrizations.weight.original.manifold, rt.Sphere)
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    prune.l1_unstructured(layer, "weight", 1)
    with conversion("overwrite"):
        assert layer.double().weight_orig.manifold is sphere
    assert prune.remove(layer, "weight").to("meta").weight.manifold is sphere


def test_functional_gradients():
    model, batch = Model(), torch.stack([ROWS, ROWS.flip(0)])
    params = {name: param.detach() for name, param in model.named_parameters()}
    gradient = torch.func.grad(lambda values, rows: functional_call(model, values, (rows,)))
    per_sample = torch.func.vmap(gradient, in_dims=(None, 0))(params, batch)
    for index, rows in enumerate(batch):
        expected = torch.autograd.grad(model(rows), list(model.parameters()))
        assert_close(tuple(value[index] for value in per_sample.values()), expected, 1e-5)
    assert labels(model.to("meta")) == labels(Model())


def test_an_ensemble_is_stacked():
    models = [Model(), Model()]
    base = copy.deepcopy(models[0]).to("meta")
    losses = torch.func.vmap(lambda state: functional_call(base, state, (ROWS,)))(
        torch.func.stack_module_state(models)
    )
    assert_close(losses, torch.stack([model(ROWS) for model in models]), 1e-5)


def test_a_functional_call_leaves_both_sides_as_they_were():
    layer, plain = rt.constrain(nn.Linear(3, 2), "weight", sphere := rt.Sphere()), nn.Linear(3, 2)
    x = torch.randn(3)
    assert torch.equal(functional_call(layer, dict(plain.named_parameters()), x), plain(x))
    assert type(plain.weight) is nn.Parameter
    assert not vars(plain.weight)
    functional_call(layer, dict(layer.named_parameters()), x)
    functional_call(layer, {"bias": rt.ManifoldParameter(sphere.random(2))}, x)
    functional_call(plain, dict(layer.named_parameters()), x)
    assert labels(layer.to("meta")) == {"weight": repr(sphere), "bias": "None"}
    assert set(labels(plain.to("meta")).values()) == {"None"}


def test_a_compiled_model_is_one_graph_throughout():
    class Listing(Model):
        def forward(self, rows):
            return super().forward(rows) + sum(param.sum() for param in self.wide.parameters())

    graphs, model = [], Listing()
    expected = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for each_model in (compiled, expected):
        optimizer = rt.optim.RiemannianSGD(each_model.parameters(), lr=0.1)
        train(each_model, optimizer)
        each_model.float().load_state_dict(copy.deepcopy(each_model.state_dict()), assign=True)
        train(each_model, rt.optim.RiemannianSGD(each_model.parameters(), lr=0.1))
    assert len(graphs) == 1
    assert labels(model) == labels(expected)
    assert_close(model.state_dict(), expected.state_dict(), 1e-5)


def test_a_functional_call_compiles_and_a_module_exports():
    layer, x = rt.constrain(nn.Linear(3, 2), "weight", sphere := rt.Sphere()), torch.randn(3)
    values = {"weight": torch.randn(2, 3)}
    call = torch.compile(lambda values: functional_call(layer, values, x), fullgraph=True, backend="eager")
    assert_close(call(values), values["weight"] @ x + layer.bias, 1e-6)
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x), 0)
    assert layer.double().weight.manifold is sphere


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    fully_shard(model.wide, mesh=mesh)
    # FSDP takes no scalar parameter.
    return fully_shard(model, mesh=mesh, ignored_params=set(model.table.weight_manifold.parameters()))


def assert_trains_like(model, expected):
    for each_model in (model, expected):
        train(each_model, rt.optim.RiemannianSGD(each_model.parameters(), lr=0.1))
    assert list(labels(model).values()) == list(labels(expected).values())
    assert_close(list(map(whole, model.parameters())), list(expected.parameters()), 1e-6)
    assert_on_manifolds(model)


def test_ddp(group_of_one):
    assert_trains_like(nn.parallel.DistributedDataParallel(fresh()), fresh())


def test_fsdp(group_of_one):
    model = sharded(fresh())
    assert hasattr(model.wide.weight, "device_mesh")
    assert labels(model) == labels(Model())
    model.unshard()
    assert labels(model) == labels(Model())
    model.reshard()
    assert_trains_like(model, fresh())


@pytest.mark.parametrize("assign", [False, True])
def test_fsdp_from_meta_and_a_checkpoint(group_of_one, assign):
    model = sharded(on_meta())
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(sharded(fresh()).state_dict(), assign=assign)
    assert rt.manifold_of(model.table.weight) is model.table.weight_manifold
    assert_trains_like(model, fresh())


def test_fsdp_from_meta_and_an_initialisation(group_of_one):
    model = sharded(on_meta()).to_empty(device="cpu")
    model.sphere.reset_parameters()
    model.table.weight_manifold.reset_parameters()
    with torch.no_grad():
        for param in filter(lambda p: p.ndim, model.parameters()):
            param.to_local().normal_()
    assert labels(rt.project_(model)) == labels(Model())
    assert_on_manifolds(model)


@pytest.mark.parametrize("axis", [0, 1])
def test_sharded_points_follow_a_learned_curvature(group_of_one, axis):
    from torch.distributed.tensor import Shard, distribute_tensor

    layer = rt.constrain(nn.Embedding(4, 3), "weight", space := rt.Lorentz(learnable=True))
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(axis)]))
    space.k.backward()
    torch.optim.SGD(space.parameters(), lr=1.0).step()
    assert space.k < 0.9
    assert_on_manifolds(layer)


def test_watching_foreign_optimizers_costs_ours_no_hook(monkeypatch):
    optimizer = rt.optim.RiemannianSGD([rt.ManifoldParameter(rt.Sphere().random(3))], lr=0.1)
    # Learned manifolds and padded tables of earlier tests have left hooks.
    monkeypatch.setattr("riemtorch.torch_private._global_optimizer_post_hooks", {})
    for key in torch_private._global_optimizer_pre_hooks.keys() - {torch_private.HOOK_KEY}:
        monkeypatch.delitem(torch_private._global_optimizer_pre_hooks, key)
    assert not step_is_watched(optimizer)
    with sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(lambda *_: None):
        assert step_is_watched(optimizer)
