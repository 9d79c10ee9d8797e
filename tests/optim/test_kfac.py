import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import riemtorch as rt
from riemtorch.optim import KFAC
from tests.support import transcriptions
from tests.support.catalogue import SPACES, assert_close, each, every_combination, state_tensors

pytestmark = pytest.mark.usefixtures("in_float64")


def joined(layer):
    return torch.cat([param.detach().reshape(len(param), -1) for param in layer.parameters()], 1).numpy()


def pull(layer, inputs):
    """Run a pass whose output gradient is random, and return that."""
    outputs = layer(inputs)
    outputs.backward(gradient := torch.randn_like(outputs))
    return gradient


def network():
    return nn.Sequential(
        nn.Conv2d(2, 3, 2),
        nn.ReLU(inplace=True),
        nn.Flatten(2),
        nn.Linear(4, 5),
        nn.ReLU(inplace=True),
        nn.LayerNorm(5),
    )


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()


@every_combination(
    momentum=[0.0, 0.7],
    kl_clip=[None, 0.01],
    timing=({"factor_frequency": 1, "inverse_frequency": 1}, {"factor_frequency": 2, "inverse_frequency": 3}),
    max_dense_size=[10, 3],
)
@pytest.mark.parametrize(("bias", "leading"), [(True, (6,)), (False, (3, 2))])
def test_linear_layers_follow_the_formulas(options, bias, leading):
    options = options | {"lr": 0.1, "damping": 0.02, "factor_decay": 0.8}
    model = nn.ModuleList(nn.Linear(4, 3, bias) for _ in range(2))
    optimizer, starts, passes = KFAC(model, **options), list(map(joined, model)), ([], [])
    for _ in range(7):
        optimizer.zero_grad()
        for layer, record in zip(model, passes, strict=True):
            a = torch.randn(*leading, 4)
            e = pull(layer, a)
            record.append(
                (np.c_[a.reshape(6, 4), np.ones((6, int(bias)))], e.reshape(6, 3).numpy(), leading[0])
            )
        optimizer.step()
    for layer, start, record in zip(model, starts, passes, strict=True):
        *_, expected = transcriptions.kfac(start, record, last=passes[1], **options)
        np.testing.assert_allclose(joined(layer), expected, atol=1e-11)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "shaping",
    [
        {},
        {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
        {"padding": "same", "groups": 2},
        {"padding": "valid", "bias": False, "groups": 2},
        {"padding": 1, "padding_mode": "circular"},
        {"padding": "same", "padding_mode": "reflect"},
    ],
)
@pytest.mark.parametrize("batch", [(3,), ()])
def test_convolutions_follow_the_formulas(shaping, batch):
    layer, images = nn.Conv2d(4, 6, (2, 3), **shaping), torch.randn(*batch, 4, 5, 6)
    options = {"lr": 0.1, "momentum": 0.0, "damping": 0.02, "factor_decay": 0.5, "kl_clip": None}
    options |= {"factor_frequency": 1, "inverse_frequency": 1, "max_dense_size": 100}
    start, reference, size = joined(layer), copy.deepcopy(layer), 6 // layer.groups
    optimizer = KFAC(layer, **options)
    gradient = pull(layer, images).movedim(-3, -1).reshape(-1, 6).numpy()
    optimizer.step()
    # A filter's patches are the derivatives of its outputs by its own weights.
    jacobian = torch.func.jacrev(lambda p: torch.func.functional_call(reference, p, images).movedim(-3, -1))(
        dict(reference.named_parameters())
    )
    patches = torch.cat([j.reshape(len(gradient), 6, 6, -1) for j in jacobian.values()], 3).detach().numpy()
    for first in range(0, 6, size):
        rows = slice(first, first + size)
        record = patches[:, first, first], gradient[:, rows], np.prod(batch)
        (expected,) = transcriptions.kfac(
            start[rows], [record], last=[(None, gradient, np.prod(batch))], **options
        )
        np.testing.assert_allclose(joined(layer)[rows], expected, atol=1e-11)


@pytest.mark.parametrize(
    "name", ["sphere", "ball", "lorentz", "stiefel", "stiefel-canonical", "user-defined"]
)
@pytest.mark.parametrize("shape", [(3, 4), (4, 3)])
def test_a_constrained_weight_takes_the_damped_natural_gradient_of_its_tangent_space(name, shape):
    layer = nn.Linear(*shape)
    rt.constrain(layer, "weight", SPACES[name].manifold)
    manifold, x, bias = layer.weight.manifold, layer.weight.detach().clone(), layer.bias.detach().clone()
    optimizer = KFAC(layer, lr=0.01, damping=0.1, kl_clip=None, cg_steps=40)
    a = torch.randn(8, shape[0])
    e = pull(layer, a)
    optimizer.step()

    frame_shape = manifold.to_frame(x, x).shape

    def lift(z):
        tangent = manifold.from_frame(x, z[: frame_shape.numel()].view(frame_shape))
        return torch.cat([tangent, z[frame_shape.numel() :, None]], 1)

    basis = torch.func.jacfwd(lift)(torch.zeros(frame_shape.numel() + len(x))).flatten(0, 1).numpy()
    a, e = np.c_[a, np.ones(8)], e / (8**0.5 * e.norm())
    curvature = transcriptions.kfac_curvature(*transcriptions.kfac_factors(a, e.numpy(), 8), 0.1)
    d = np.linalg.solve(
        basis.T @ curvature @ basis + 0.1 * np.eye(basis.shape[1]), basis.T @ (e.numpy().T @ a).ravel()
    )
    step = -0.01 * lift(torch.tensor(d))
    assert_close([layer.weight, layer.bias], [manifold.retr(x, step[:, :-1]), bias + step[:, -1]], 1e-10)


def test_accumulated_batches_equal_one_large_batch():
    whole = network()
    split, batch = copy.deepcopy(whole), torch.randn(6, 2, 3, 3)
    train(whole, KFAC(whole), [batch])
    optimizer = KFAC(split)
    split(torch.randn(4, 2, 3, 3)).sum().backward()
    optimizer.zero_grad()  # drops that pass
    for part in (batch[:2], batch[2:]):
        (split(part).sin().mean() * len(part) / 6).backward()
        split(torch.randn(4, 2, 3, 3))  # with no backward pass it counts for nothing
    optimizer.step()
    assert_close(list(split.parameters()), list(whole.parameters()), 1e-9)


def in_two_passes(outputs):
    (outputs.sin() - outputs).mean().backward(retain_graph=True)
    outputs.mean().backward()


def after_a_discarded_pass(model, batch):
    model(batch + 1).sum().backward()
    model.zero_grad()
    model(batch).sin().mean().backward()


def after_a_pass_zeroed_in_place(model, batch):
    (1e9 * model(batch + 1).sin().sum()).backward()
    model.zero_grad(set_to_none=False)
    model(batch).sin().mean().backward()


def between_probes(model, batch):
    torch.autograd.functional.jacobian(model, batch, vectorize=True)
    outputs = model(batch)
    torch.autograd.grad(outputs.sum(), batch, create_graph=True)
    outputs.sin().mean().backward()
    torch.autograd.grad(model(batch).sum(), list(model.parameters()))


def out_of_place(model, batch):
    model[1].inplace = model[4].inplace = False
    model(batch).sin().mean().backward()


PASSES = {
    "out of place": out_of_place,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False).sin().mean().backward(),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True).sin().mean().backward(),
    "create_graph": lambda model, x: model(x).sin().mean().backward(create_graph=True),
    "compiled": lambda model, x: torch.compile(model, backend="eager")(x).sin().mean().backward(),
    "two passes": lambda model, x: in_two_passes(model(x)),
    "discarded pass": after_a_discarded_pass,
    "pass zeroed in place": after_a_pass_zeroed_in_place,
    "probes": between_probes,
}


@pytest.mark.filterwarnings(
    "ignore:Using backward", "ignore:The .grad attribute of a Tensor that is not a leaf"
)
@each("run", PASSES)
def test_the_way_a_pass_is_run_changes_nothing(run):
    plain = network()
    model, batch = copy.deepcopy(plain), torch.randn(6, 2, 3, 3, requires_grad=True)
    train(plain, KFAC(plain), [batch])
    optimizer = KFAC(model)
    run(model, batch)
    optimizer.step()
    assert_close(list(model.parameters()), list(plain.parameters()), 1e-9)


def test_a_grad_scaler_changes_nothing():
    plain, scaler = network(), torch.amp.GradScaler("cpu")
    model, batch = copy.deepcopy(plain), torch.randn(6, 2, 3, 3)
    train(plain, KFAC(plain), [batch])
    optimizer = KFAC(model, grad_scaler=scaler)
    scaler.scale(model(batch).sin().mean()).backward()
    scaler.step(optimizer)
    assert_close(list(model.parameters()), list(plain.parameters()), 1e-9)


def test_a_layer_called_in_a_loop_equals_one_call_on_the_sequence():
    whole = nn.Linear(3, 2)
    looped, batch = copy.deepcopy(whole), torch.randn(4, 5, 3)
    train(whole, KFAC(whole), [batch])
    train(lambda x: torch.stack([looped(step) for step in x.unbind(1)]), KFAC(looped), [batch])
    assert_close(list(looped.parameters()), list(whole.parameters()))


def test_a_checkpoint_of_other_layers_is_refused():
    model = network()
    optimizer = KFAC(model, lr=0.5, exclude=[model[3]])
    with pytest.raises(ValueError, match="other layers"):
        optimizer.load_state_dict(KFAC(model).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_pass_that_is_not_finite_leaves_the_factors_alone():
    layer = nn.Linear(3, 2)
    optimizer = KFAC(layer)
    pull(layer, torch.full((4, 3), torch.inf))
    layer.zero_grad()
    pull(layer, torch.randn(4, 3))
    optimizer.step()
    assert all(value.isfinite().all() for value in state_tensors(optimizer, layer.weight).values())


def test_which_parameters_take_adam():
    class Gated(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).tanh()

    layers = {name: nn.Linear(4, 4) for name in ("covered", "tied", "excluded", "apart")}
    layers |= {"table": nn.Embedding(4, 4), "gated": Gated(4, 4), "attention": nn.MultiheadAttention(4, 2)}
    model = nn.ModuleDict(layers)
    model["tied"].weight = model["table"].weight
    rest = [param for param in model.parameters() if param is not model["apart"].bias]
    optimizer = KFAC(
        model, params=[{"params": rest}, {"params": [model["apart"].bias]}], exclude=[model["excluded"]]
    )
    factored = {name for name, param in model.named_parameters() if "exp_avg" not in optimizer.state[param]}
    assert factored == {"covered.weight", "covered.bias", "apart.weight"}


def test_other_parameters_equal_torchs_adam():
    ours = nn.LayerNorm(5)
    theirs, batches = copy.deepcopy(ours), torch.randn(4, 3, 5)
    train(ours, KFAC(ours, lr=0.1, adam_lr_ratio=0.5), batches)
    train(theirs, torch.optim.Adam(theirs.parameters(), lr=0.05), batches)
    assert_close(list(ours.parameters()), list(theirs.parameters()))


@pytest.mark.parametrize("ending", ["close", "with", "collect", "refused"])
def test_hooks_are_removed(ending):
    model = network()
    if ending == "refused":
        with pytest.raises(ValueError, match="damping"):
            KFAC(
                model,
                params=[{"params": model[0].parameters()}, {"params": model[3].parameters(), "damping": 0}],
            )
    else:
        optimizer = KFAC(model)
        assert model[0]._forward_hooks
    if ending == "close":
        optimizer.close()
        with pytest.raises(RuntimeError, match="closed"):
            train(model, optimizer, [torch.randn(2, 2, 3, 3)])
    elif ending == "with":
        with optimizer:
            train(model, optimizer, [torch.randn(2, 2, 3, 3)])
    elif ending == "collect":
        del optimizer
        gc.collect()
    assert not any(module._forward_hooks for module in model.modules())
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())


def test_resuming_and_copying_are_exact():
    model, batches = rt.constrain(network(), "3.weight", rt.Sphere()), torch.randn(9, 4, 2, 3, 3)
    optimizer = KFAC(model, inverse_frequency=3, factor_frequency=2)
    train(model, optimizer, batches[:4])
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded = pickle.loads(pickle.dumps(model))
    resumed = KFAC(loaded)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    runs = [(model, optimizer), (loaded, resumed), copy.deepcopy((model, optimizer))]
    for run in runs:
        train(*run, batches[4:])
    for other, _ in runs[1:]:
        assert_close(list(other.parameters()), list(model.parameters()), 0)


def test_a_weight_that_is_used_without_its_layer_draws_a_warning():
    layer = nn.Linear(3, 2)
    optimizer, start = KFAC(layer), layer.weight.detach().clone()
    layer.weight.sum().backward()
    with pytest.warns(UserWarning, match="no pass through its layer"):
        optimizer.step()
    assert (layer.weight < start).all()


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes the model itself"):
        KFAC(network().parameters())
    with pytest.raises(ValueError, match="modules of the model"):
        KFAC(network(), exclude=[nn.Linear(2, 2)])
