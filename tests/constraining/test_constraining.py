"""`constrain` over a model."""

import copy

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import assert_close
from tests.support.constrained_models import assert_unchanged, constrained_names, holder, network, snapshot


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.weight", ["0.weight", "1.0.weight", "2.weight"]),
        ("?.weight", ["0.weight", "2.weight"]),
        ("[12].*.weight", ["1.0.weight"]),
    ],
)
def test_a_glob_constrains_its_matches_as_single_names_do(pattern, names):
    model = network()
    expected = copy.deepcopy(model)
    for name in names:
        rt.constrain(expected, name, rt.Stiefel())
    assert constrained_names(rt.constrain(model, pattern, rt.Stiefel())) == names
    assert_close(model.state_dict(), expected.state_dict(), 0)
    assert constrained_names(rt.unconstrain(model, "1.*")) == [name for name in names if name[0] != "1"]


def test_a_name_with_brackets_is_a_name_first():
    model = nn.ParameterDict({"w[0]": torch.randn(3), "w0": torch.randn(3)})
    assert constrained_names(rt.constrain(model, "w[0]", rt.Sphere())) == ["w[0]"]


@pytest.mark.parametrize("pattern", ["*.lora_a.*.weight", "*.lora_A.weight", "lora_A"])
def test_no_match_shows_near_names(pattern):
    def layer():
        return nn.ModuleDict(
            {k: nn.ModuleDict({"default": nn.Linear(2, 2)}) for k in ("base", "lora_B", "lora_A")}
        )

    model = nn.Sequential(*(layer() for _ in range(20)))
    for call in (lambda: rt.constrain(model, pattern, rt.Sphere()), lambda: rt.unconstrain(model, pattern)):
        with pytest.raises(ValueError, match=r"nearest names are '\d.lora_A.default") as error:
            call()
        assert len(str(error.value)) < 250


def test_one_refused_match_leaves_all_as_they_were():
    model = rt.constrain(network(), "0.weight", rt.Lorentz())
    nn.init.zeros_(model[2].weight)
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"Sequential.2.weight: it is all zero"):
        rt.constrain(model, "*.weight", rt.Scaled(rt.Sphere(), learnable=True))
    assert_unchanged(model, before)


def test_a_tie_is_constrained_once_and_checked_in_every_layer():
    model = network()
    model[2].weight = model[0].weight
    rt.constrain(model, "?.weight", rt.Lorentz(learnable=True))
    assert model[2].weight is model[0].weight
    assert sum(isinstance(part, rt.Manifold) for _, part in model.named_modules(remove_duplicate=False)) == 1
    assert rt.constrain(model, "2.weight", space := rt.Lorentz(learnable=True))[2].weight_manifold is space
    model[0].max_norm = 1.0
    with pytest.raises(ValueError, match="max_norm"):
        rt.constrain(model, "2.weight", rt.Sphere())


def test_a_glob_skips_curvatures_and_a_displaced_one_is_still_trained():
    model = rt.constrain(network(), "*.weight", shared := rt.Lorentz(learnable=True))
    rt.constrain(model, "0.*", other := rt.PoincareBall(learnable=True))
    assert {*shared.parameters(), *other.parameters()} <= set(model.parameters())
    assert constrained_names(model) == ["0.weight", "1.0.weight", "2.weight"]


@pytest.mark.parametrize("shape", [(4, 6, 2), (4, 2, 6)], ids=["tall", "wide"])
def test_a_stack_of_points_is_flattened_only_on_request(shape):
    frames = rt.Stiefel().random(4, 6, 2)
    model = holder(frames if shape == frames.shape else frames.mT)
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"blocks=4.*blocks=1"):
        rt.constrain(model, "w", rt.Stiefel())
    assert_unchanged(model, before)
    assert_close(rt.constrain(model, "w", rt.Stiefel(), blocks=4).state_dict(), before[0], 1e-6)
    flat = rt.constrain(model, "w", rt.Stiefel(), blocks=1)["w"].detach().flatten(1)
    assert_close(flat @ flat.T, torch.eye(4), 1e-6)


@pytest.mark.parametrize("blocks", [None, 4])
def test_a_stack_of_vectors_is_refused_with_its_own_remedy(blocks):
    with pytest.raises(ValueError, match=r"ManifoldParameter.*blocks=1"):
        rt.constrain(holder(rt.Sphere().random(4, 3, 2)), "w", rt.Sphere(), blocks=blocks)


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_zero_weight_is_refused_where_it_could_never_move(ndim):
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4))
    nn.init.zeros_(model[1].weight)
    with pytest.raises(ValueError, match=r"1\.weight: it is all zero.*never move"):
        rt.constrain(model, "*.weight", rt.FixedNorm(ndim))
    assert rt.manifold_of(model[0].weight) is None
    assert not rt.constrain(model, "1.weight", rt.PoincareBall())[1].weight.any()
    table = rt.constrain(nn.Embedding(3, 2, padding_idx=0), "weight", rt.FixedNorm(ndim))
    assert not table.weight[0].any()
    pruned = nn.Conv2d(2, 3, 2)
    nn.init.zeros_(pruned.weight[0])
    assert not rt.constrain(pruned, "weight", rt.FixedNorm(ndim)).weight[0].any()


def test_a_stack_with_two_leading_axes_is_not_flattened_unasked():
    layer, heads = nn.Module(), rt.Stiefel().random(2, 4, 6, 3).detach()
    layer.weight = nn.Parameter(torch.empty(heads.shape).copy_(heads))
    with pytest.raises(ValueError, match=r"already holds a stack.*ManifoldParameter"):
        rt.constrain(layer, "weight", rt.Stiefel())
    assert layer.weight.equal(heads)
    rows = rt.constrain(layer, "weight", rt.Stiefel(), blocks=1).weight.flatten(1)
    torch.testing.assert_close(rows @ rows.T, torch.eye(2, dtype=rows.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "ball",
    [
        rt.PoincareBall(4.0),
        rt.Stereographic(-4.0),
        rt.Scaled(rt.PoincareBall(4.0), 3.0),
        rt.ProductManifold((rt.PoincareBall(4.0), 2)),
    ],
    ids=repr,
)
def test_rows_outside_the_ball_start_at_half_its_radius_and_the_others_stay(ball, axis, dtype):
    rows = torch.tensor([[0.6, 0.8], [-3e4, 4e4], [0.49, 0.0], [0.1, -0.1], [0.0, 0.0]], dtype=dtype)
    started = rt.constrain(holder(rows.movedim(0, axis)), "w", ball, axis=axis).w.detach().movedim(axis, 0)
    assert torch.equal(started[2:], rows[2:])
    assert torch.allclose(started[:2].float(), torch.tensor([[0.15, 0.2], [-0.15, 0.2]]), atol=2e-3)


def test_a_point_that_was_rounded_onto_the_rim_stays_near_it():
    assert rt.constrain(holder(torch.tensor([[1.001, 0.0]])), "w", rt.PoincareBall()).w[0, 0] > 0.99


def test_a_matrix_outside_the_bounded_domain_starts_halfway_to_the_rim():
    started = rt.constrain(holder(torch.diag(torch.tensor([3j, 0.2]))), "w", rt.BoundedDomain()).w
    assert torch.allclose(started, torch.diag(torch.tensor([0.5j, 0.1])), atol=1e-3)


def test_a_glob_that_matches_a_norm_says_to_narrow_it():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
    with pytest.raises(ValueError, match=r"1\.weight: .*cannot hold shape \(3,\).*narrow the pattern"):
        rt.constrain(model, "*.weight", rt.Stiefel())


def test_a_parameter_or_a_state_dict_is_no_model(tmp_path):
    layer = nn.Linear(3, 3)
    with pytest.raises(TypeError, match=r"give the nn\.Module.*got Parameter"):
        rt.constrain(layer.weight, "weight", rt.Stiefel())
    for call in (rt.save_constraints, rt.load_constraints):
        with pytest.raises(TypeError, match=r"give the nn\.Module.*got OrderedDict"):
            call(layer.state_dict(), tmp_path)


@pytest.mark.parametrize("call", [rt.save_constraints, rt.load_constraints])
def test_a_file_is_no_folder(call, tmp_path):
    with pytest.raises(NotADirectoryError, match="give a folder"):
        call(network(), tmp_path / "constraints.json")
    assert not list(tmp_path.iterdir())
