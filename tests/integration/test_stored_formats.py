"""Files written in each format, which every later release must open. Never write them again."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import riemtorch as rt
from riemtorch import embed
from tests.support.catalogue import assert_close, state_tensors, step_with
from tests.support.paths import FIXTURES
from tests.support.stored_networks import NETWORKS, stored_network, train_stored_network

CHECKPOINTS = {
    name: case
    for file in ("optimizers_v1.pt", "preconditioners_v1.pt")
    for name, case in torch.load(FIXTURES / file, weights_only=True).items()
}
SOLVERS = {
    name: case
    for file in ("solvers_v1.pt", "solvers_v2.pt")
    for name, case in torch.load(FIXTURES / file, weights_only=True).items()
}


@pytest.mark.parametrize("case", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_an_optimizer_resumes_from_format_1(case):
    manifolds = [rt.Euclidean(), rt.Lorentz(), rt.Stiefel()]
    params = [rt.ManifoldParameter(x.clone(), m) for x, m in zip(case["points"], manifolds, strict=True)]
    optimizer = getattr(rt.optim, case["optimizer"])(params)
    optimizer.load_state_dict(case["checkpoint"])
    for name, value in state_tensors(optimizer, params[0]).items():
        assert torch.equal(value, case["checkpoint"]["state"][0][name])
    step_with(optimizer, params, case["gradients"])
    assert_close(params, case["next_points"], 1e-9)


@pytest.mark.parametrize("case", SOLVERS.values(), ids=SOLVERS)
def test_a_solver_resumes(case):
    x = rt.ManifoldParameter(case["point"].clone(), rt.EuclideanStiefel())
    optimizer = getattr(rt.optim, case["optimizer"])([x])
    optimizer.load_state_dict(case["checkpoint"])
    optimizer.step(lambda: (x * (case["matrix"] @ x) * torch.tensor([3, 2, 1])).sum())
    assert_close(x, case["next_point"], 1e-8)


def test_weights_with_radii_axes_and_blocks_resume():
    case = torch.load(FIXTURES / "weights_v1.pt", weights_only=True)
    params = list(map(rt.ManifoldParameter, case["points"], case["manifolds"]))
    optimizer = rt.optim.RiemannianAdam(params)
    optimizer.load_state_dict(case["checkpoint"])
    step_with(optimizer, params, case["gradients"])
    assert_close(params, case["next_points"], 1e-9)


@pytest.mark.parametrize("case", NETWORKS.values(), ids=NETWORKS)
def test_a_network_resumes(case):
    model, optimizer = stored_network(case["optimizer"], case["options"])
    model.load_state_dict(case["model"])
    optimizer.load_state_dict(case["checkpoint"])
    for key, state in optimizer.state_dict()["state"].items():
        stored = case["checkpoint"]["state"][key]
        assert_close({name: state[name] for name in stored}, stored, 0)
    train_stored_network(model, optimizer, case["batches"])
    assert_close(dict(model.state_dict()), case["next_model"], 1e-9)


def test_every_optimizer_has_a_stored_checkpoint():
    exported = [getattr(rt.optim, name) for name in rt.optim.__all__]
    rules = {kind.rule.name for kind in exported if hasattr(kind, "rule")}
    cases = [*CHECKPOINTS.values(), *NETWORKS.values()]
    assert rules == {case["checkpoint"]["param_groups"][0]["rule"] for case in cases}


def test_a_pickled_model_and_optimizer_go_on():
    stored = torch.load(FIXTURES / "pickles_v1.pt", weights_only=False)
    model, optimizer = stored["model"], stored["optimizer"]
    model.load_state_dict(stored["state_dict"])
    optimizer.zero_grad()
    model(torch.arange(5)).sin().sum().backward()
    optimizer.step()
    assert_close(dict(model.state_dict()), stored["next_model"], 1e-5)
    for param in model.double().parameters():
        for part in param.manifold.modules() if rt.manifold_of(param) else ():
            getattr(part, "reset_parameters", lambda: None)()
    assert model[0].manifold.c.item() == pytest.approx(0.7)
    assert sum(rt.manifold_of(param) is not None for param in model.parameters()) == 5


def test_master_points_beyond_the_reach_of_half_precision_resume():
    stored = torch.load(FIXTURES / "pickles_v1.pt", weights_only=False)
    param = rt.ManifoldParameter(stored["far"], rt.PoincareBall())
    optimizer = rt.optim.RiemannianAdam([param])
    optimizer.load_state_dict(stored["far_checkpoint"])
    optimizer.param_groups[0]["lr"] = 0.0
    step_with(optimizer, [param], [torch.zeros_like(param)])
    assert torch.equal(optimizer.state[param]["master"], stored["far_checkpoint"]["state"][0]["master"])


def test_an_embedding_opens_from_format_1():
    model = embed.Embedding.load(FIXTURES / "embedding_v1.npz")
    assert (model.names, model.manifold) == (["São Paulo", "city"], "lorentz")
    assert model.points.tolist() == [[3.0, 2.0, 2.0], [1.0, 0.0, 0.0]]


def test_an_embedding_opens_from_format_2():
    model = embed.Embedding.load(FIXTURES / "embedding_v2.npz")
    assert (model.names, model.manifold) == (["São Paulo", "Santos"], "sphere:1,euclidean:1")
    assert (model.edges.tolist(), model.lengths.tolist()) == ([[0, 1]], [5.0])
    assert embed.neighbors(model, "Santos") == [("São Paulo", pytest.approx(5))]


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("name", ["kfac", "kfac_v2"])
def test_kfac_resumes_through_a_distributed_checkpoint(name, tmp_path):
    """That loader asks the file for every key of today's checkpoint."""
    case = NETWORKS[name]
    dcp.save(case["checkpoint"], checkpoint_id=tmp_path)
    model, optimizer = stored_network(case["optimizer"], case["options"])
    train_stored_network(model, optimizer, case["batches"])
    dcp.load(checkpoint := optimizer.state_dict(), checkpoint_id=tmp_path)
    model.load_state_dict(case["model"])
    optimizer.load_state_dict(checkpoint | {"state": case["checkpoint"]["state"]})
    train_stored_network(model, optimizer, case["batches"])
    assert_close(dict(model.state_dict()), case["next_model"], 1e-9)
