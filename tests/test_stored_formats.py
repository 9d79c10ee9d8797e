"""Files written in format 1, which every later release must open. Never write them again."""

from pathlib import Path

import pytest
import torch
from catalogue import assert_close, state_tensors, step_with

import riemtorch as rt
from riemtorch import embed

FIXTURES = Path(__file__).parent / "fixtures"
CHECKPOINTS = {
    name: case
    for file in ("optimizers_v1.pt", "preconditioners_v1.pt")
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


def test_an_embedding_opens_from_format_1():
    model = embed.Embedding.load(FIXTURES / "embedding_v1.npz")
    assert (model.names, model.manifold) == (["São Paulo", "city"], "lorentz")
    assert model.points.tolist() == [[3.0, 2.0, 2.0], [1.0, 0.0, 0.0]]
