"""Layers, solvers, samplers and the command give right answers on each device."""

import copy
import json

import pytest
import torch

import riemtorch as rt
from riemtorch import cli
from riemtorch.nn import HyperbolicClassifier, LorentzLinear, ManifoldEmbedding, MobiusLinear
from tests.support.catalogue import SPACES, assert_close, each
from tests.support.sampling import RUNS


@each("kind, linear", {"ball": (rt.PoincareBall, MobiusLinear), "lorentz": (rt.Lorentz, LorentzLinear)})
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_layers_train_as_on_the_cpu(kind, linear, learnable, sparse, device):
    manifold = kind(0.7, learnable=learnable)
    model = torch.nn.Sequential(
        ManifoldEmbedding(12, 4, manifold, sparse=sparse),
        linear(4, 3, manifold),
        HyperbolicClassifier(3, 3, manifold),
    )
    runs = {"device": rt.project_(model.double())}
    runs["cpu"] = copy.deepcopy(model).cpu()
    losses = {name: [] for name in runs}
    for name, network in runs.items():
        optimizer = rt.optim.RiemannianAdam(
            network.parameters(), lr=0.03, fused=None if name == "cpu" else False
        )
        tokens = torch.arange(12, device=network[0].weight.device)
        for _ in range(10):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(tokens), tokens % 3)
            loss.backward()
            optimizer.step()
            losses[name].append(loss.item())
    assert model[0].weight.device.type == device
    assert losses["device"][-1] < losses["device"][0]
    assert losses["device"] == pytest.approx(losses["cpu"], rel=1e-7)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])
@each("manifold", {"stiefel": rt.Stiefel(), "grassmann": rt.Grassmann()})
def test_solvers_find_the_leading_eigenvalues(method, manifold, device):
    a = torch.randn(40, 40, dtype=torch.float64)
    a = a + a.T
    start = manifold.random(40, 3, dtype=a.dtype)
    result = rt.minimize(lambda x: -(x * (a @ x)).sum(), start, method=method)
    assert result.x.device.type == device
    assert -result.fun == pytest.approx(torch.linalg.eigvalsh(a.cpu())[-3:].sum().item(), rel=1e-9)


@each("make, steps", RUNS)
@pytest.mark.usefixtures("device")
def test_samplers_find_the_mean_of_a_von_mises_fisher_density(make, steps):
    x = rt.ManifoldParameter(rt.Sphere().projx(torch.ones(2000, 3)), rt.Sphere())
    sampler = make([x], chains=len(x))
    for _ in range(steps):
        sampler.step(lambda: 4 * x[:, 0])
    mean = torch.tensor(4.0).tanh().reciprocal().item() - 1 / 4
    assert x[:, 0].mean().item() == pytest.approx(mean, abs=0.025)  # 4.5 standard errors


@each("space", {name: SPACES[name] for name in ("stiefel", "grassmann", "special-orthogonal")})
@pytest.mark.usefixtures("device")
def test_a_batch_of_large_matrices_is_projected_as_on_the_cpu(space):
    a = torch.randn(8, 40, 40, dtype=torch.float64)
    assert_close(space.manifold.projx(a).cpu(), space.manifold.projx(a.cpu()), 1e-9)


@pytest.mark.usefixtures("device")
def test_a_batch_of_very_tall_matrices_is_retracted():
    manifold = rt.Stiefel()
    x = manifold.random(2, 524_281, 2, dtype=torch.float64).detach()
    moved = x + (u := manifold.proju(x, torch.randn_like(x)))
    q, r = torch.linalg.qr(moved.cpu())
    assert_close(manifold.retr(x, u).cpu(), q * r.diagonal(dim1=-2, dim2=-1).sign()[:, None])


def test_the_command_embeds_a_tree(device, tmp_path, capsys):
    (edges := tmp_path / "tree.tsv").write_text("".join(f"n{i}\tn{(i - 1) // 3}\n" for i in range(1, 40)))
    arguments = ["embed", str(edges), "--dim", "5", "--epochs", "100", "--out", str(tmp_path / "tree.npz")]
    with torch.device("cpu"):  # as in a shell
        assert cli.main([*arguments, "--device", device, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["map"] > 0.95
