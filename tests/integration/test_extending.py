"""The rule that the manual shows, and what a new rule or group is told when it is wrong."""

import io
import re

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.optim.engine import Kind, RuleOptimizer, Slot
from riemtorch.optim.psgd import LieGroup, register_group
from riemtorch.optim.psgd.group import GROUPS
from tests.support.catalogue import assert_close, every_space, sparse_rows, step_with, twin
from tests.support.paths import ROOT

PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
MANUAL = {}
exec(re.search(r"## A rule\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], MANUAL)
Adagrad, AdagradRule = MANUAL["Adagrad"], MANUAL["AdagradRule"]
DOUBLE = torch.float64


@pytest.mark.parametrize(
    ("sparse", "options"), [(False, {}), (False, {"weight_decay": 0.1, "maximize": True}), (True, {})]
)
def test_the_rule_is_torchs_adagrad_on_plain_parameters(sparse, options):
    ours = [nn.Parameter(torch.randn(6, width, dtype=DOUBLE)) for width in (2, 3)]
    theirs = [nn.Parameter(param.detach().clone()) for param in ours]
    optimizer, reference = Adagrad(ours, 0.1, **options), torch.optim.Adagrad(theirs, 0.1, **options)
    for _ in range(10):
        gradients = [torch.randn_like(param) for param in ours]
        if sparse:
            gradients = [sparse_rows(torch.randint(6, (4,)), g[:4], g.shape) for g in gradients]
        step_with(optimizer, ours, gradients)
        with torch.sparse.check_sparse_tensor_invariants():
            step_with(reference, theirs, gradients)
    assert_close(ours, theirs)


def test_the_rule_finds_the_least_eigenvector():
    basis = torch.linalg.qr(torch.randn(5, 5, dtype=DOUBLE)).Q
    matrix = basis * torch.arange(1, 6) @ basis.T
    x = rt.ManifoldParameter(rt.Sphere().random(5, dtype=DOUBLE))
    optimizer = Adagrad([x], lr=0.5)
    for _ in range(200):
        step_with(optimizer, [x], [2 * matrix @ x.detach()])
    assert_close(x.detach().outer(x.detach()), basis[:, 0].outer(basis[:, 0]), 1e-9)


@every_space
def test_the_rule_resumes_with_sparse_gradients_as_it_runs_with_dense_ones(space):
    dense = space.parameter(3)
    optimizer, stored = Adagrad([dense], lr=0.1), io.BytesIO()
    step_with(optimizer, [dense], [torch.randn_like(dense)])
    torch.save(optimizer.state_dict(), stored)
    stored.seek(0)
    sparse, gradient = twin(dense), torch.randn_like(dense)
    resumed = Adagrad([sparse])
    resumed.load_state_dict(torch.load(stored))
    step_with(optimizer, [dense], [gradient])
    step_with(resumed, [sparse], [gradient.to_sparse(1)])
    assert_close(sparse, dense)


def with_slot(name, kind):
    return {"slots": lambda *_: {name: Slot(kind)}}


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ({}, {"lr_decay": 0.1}, "no option lr_decay"),
        ({}, {"distributed": True}, "not divisible"),
        ({"name": None}, {}, "name must be a string"),
        (with_slot("step", Kind.POINT), {}, "a name that the engine uses"),
        (with_slot("mean", Kind.FRAME), {}, "needs uses_frames=True"),
        (with_slot("mean", Kind.TANGENT) | {"uses_frames": True}, {}, "needs uses_frames=False"),
    ],
)
def test_a_wrong_rule_is_refused_at_construction(members, options, message):
    kind = type("Wrong", (Adagrad,), {"rule": type("WrongRule", (AdagradRule,), members)()})
    with pytest.raises((TypeError, ValueError), match=message):
        kind([nn.Parameter(torch.ones(2))], **options)


def test_a_class_in_place_of_a_rule_or_a_name_is_refused():
    with pytest.raises(TypeError, match="must be an instance"):
        type("Wrong", (RuleOptimizer,), {"rule": AdagradRule})([nn.Parameter(torch.ones(2))], lr=0.1)
    with pytest.raises(TypeError, match="takes a name"):
        register_group(Rows)


class Rows(LieGroup):
    """One scale for each row of a matrix."""

    row_state = ("q",)

    def initialize(self, like, randomness):
        return {"q": like.new_ones(len(like), self.layout.shape[0]), "bound": torch.zeros_like(like)}

    def apply(self, state, g):
        return state["q"][..., None] ** 2 * g

    def fit(self, state, v, h, step):
        a, b = self.apply(state, h).square().sum(2), v.square().sum(2)
        size, bound = step.size(state["bound"], (a + b).amax(1))
        return {"q": state["q"] * (1 - size[:, None] * (a - b)), "bound": bound}


@pytest.mark.parametrize("sparse", [False, True])
def test_a_group_with_row_state_whitens_each_row(sparse, monkeypatch):
    monkeypatch.setitem(GROUPS, "rows", Rows)
    table, sizes = nn.Parameter(torch.zeros(3, 50)), torch.tensor([0.1, 1, 10])
    optimizer = rt.optim.PSGD([table], preconditioner="rows", preconditioner_lr=0.1)
    for _ in range(300):
        gradient = sizes[:, None] * torch.randn(3, 50)
        step_with(optimizer, [table], [gradient.to_sparse(1) if sparse else gradient])
    state = optimizer.state[table]
    assert_close(state["gain"] * state["q"] ** 2 * sizes, torch.ones(3), 0.1)


def test_a_group_cannot_take_the_name_of_psgds_own_state(monkeypatch):
    monkeypatch.setitem(
        GROUPS, "rows", type("Wrong", (Rows,), {"initialize": lambda _, like, __: {"gain": like}})
    )
    with pytest.raises(ValueError, match="a name that PSGD uses"):
        rt.optim.PSGD([nn.Parameter(torch.ones(2, 2))], preconditioner="rows")
