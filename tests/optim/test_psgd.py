import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import riemtorch as rt
from riemtorch.optim import PSGD, psgd
from tests.support.catalogue import (
    CORE,
    SIBLINGS,
    SPACES,
    USER_DEFINED,
    assert_close,
    each,
    sparse_rows,
    state_tensors,
    step_with,
    twin,
)

DOUBLE = torch.float64
every_group = pytest.mark.parametrize("name", ["kron", "diag", "dense", "lra", "xmat"])
both_closures = pytest.mark.parametrize("calls_backward", [False, True], ids=["exact", "differences"])


def closure_of(optimizer, loss, calls_backward):
    def closure():
        optimizer.zero_grad()
        value = loss()
        if calls_backward:
            value.backward()
        return value

    return closure


def minimise(optimizer, loss, steps, calls_backward=False, decay=1.0):
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay ** (1 / steps))
    for _ in range(steps):
        optimizer.step(closure_of(optimizer, loss, calls_backward))
        schedule.step()


def shapes(optimizer, param):
    return {name: tuple(value.shape) for name, value in state_tensors(optimizer, param).items() if value.ndim}


@pytest.mark.thinned
@every_group
@both_closures
def test_newton_solves_a_least_squares_problem(name, calls_backward):
    layer, unused = nn.Linear(4, 3, dtype=DOUBLE), nn.Parameter(torch.ones(2, dtype=DOUBLE))
    inputs, targets = (
        torch.randn(50, 4, dtype=DOUBLE) * torch.logspace(0, 1, 4),
        torch.randn(50, 3, dtype=DOUBLE),
    )
    optimizer = PSGD([unused, *layer.parameters()], 0.5, name, "newton", momentum=0.5)
    minimise(optimizer, lambda: (layer(inputs) - targets).square().sum(), 400, calls_backward)
    solution = torch.linalg.lstsq(nn.functional.pad(inputs, (0, 1), value=1), targets).solution
    assert_close(torch.cat([layer.weight.T, layer.bias[None]]), solution, 1e-7)
    assert torch.equal(unused, torch.ones(2, dtype=DOUBLE))


@each("space", CORE | USER_DEFINED, slow=SIBLINGS)
def test_newton_reaches_a_known_optimum_on_every_manifold(space):
    manifold, param = space.manifold, space.parameter(2)
    target = manifold.retr(param.detach(), space.tangent(param.detach(), 0.4))
    minimise(PSGD([param], 0.5, fit="newton", momentum=0.5), lambda: (param - target).square().sum(), 150)
    assert_close(param, target, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "lr", "decay", "steps"), [("whiten", 0.03, 0.01, 2000), ("newton", 70.0, 0.5, 800)]
)
def test_brockett(fit, lr, decay, steps):
    eigenvalues, weights = torch.logspace(0, 4, 100, dtype=DOUBLE), torch.arange(10, 0, -1, dtype=DOUBLE) / 10
    basis = rt.Stiefel().random(100, 100, dtype=DOUBLE)
    matrix, x = (
        basis * eigenvalues @ basis.T,
        rt.ManifoldParameter(rt.EuclideanStiefel().random(100, 10, dtype=DOUBLE)),
    )

    def loss():
        return (x * (matrix @ x) * weights).sum()

    minimise(PSGD([x], lr, fit=fit), loss, steps, decay=decay)
    assert 0 <= loss() / (eigenvalues[:10] @ weights) - 1 < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_the_default_descends_rosenbrocks_valley_without_climbing_out(dtype):
    """The inverse-free update climbs from 8 to over 700."""
    x, losses = nn.Parameter(torch.zeros(100, dtype=dtype)), []

    def loss():
        losses.append((100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2).sum())
        return losses[-1]

    minimise(PSGD([x], 0.1), loss, 2000, calls_backward=True, decay=0.01)
    assert max(losses) == losses[0]
    assert_close(x.detach(), torch.ones_like(x), 1e-2)


@pytest.mark.parametrize("fused", [None, False])
def test_steps_soon_leave_the_clip_after_gradients_grow_a_millionfold(fused):
    x = nn.Parameter(torch.zeros(50))
    optimizer = PSGD([x], 1.0, momentum=0, fused=fused)
    for scale in [1.0] * 20 + [1e6] * 30:
        x.data.zero_()
        step_with(optimizer, [x], [scale * torch.randn(50)])
    assert 0.5 < x.square().mean().sqrt() < 1.95


@every_group
@pytest.mark.parametrize("fit", ["whiten", "newton"])
def test_ball_and_hyperboloid_runs_agree(name, fit):
    def to_ball(x):
        return x[..., 1:] / (1 + x[..., :1])

    ball, lorentz = rt.PoincareBall(retraction="exp"), rt.Lorentz()
    start, anchors = (
        lorentz.random(6, 4, dtype=DOUBLE).detach(),
        lorentz.random(3, 1, 4, dtype=DOUBLE).detach(),
    )
    ends = []
    for manifold, chart in ((ball, to_ball), (lorentz, torch.clone)):
        x, fixed = rt.ManifoldParameter(chart(start), manifold), chart(anchors)
        optimizer = PSGD([x], 0.05, name, fit, weight_decay=0.1)
        minimise(optimizer, lambda m=manifold, x=x, fixed=fixed: (m.dist(x, fixed) - 1).square().sum(), 15)
        ends.append(x.detach())
    assert_close(ends[0], to_ball(ends[1]), 1e-8)
    assert lorentz.dist(ends[1], start).mean() > 0.05


def test_whitening_does_not_blow_up_along_normal_directions():
    x = rt.ManifoldParameter(rt.Sphere().origin(6, dtype=DOUBLE))
    optimizer = PSGD([x], 0.0, whiten="gradient", preconditioner_lr=0.1, initial_scale=1.0)
    for _ in range(500):
        step_with(optimizer, [x], [torch.randn_like(x)])
    assert torch.linalg.matrix_norm(optimizer.state[x]["q0"], 2) < 2


@pytest.mark.parametrize("whiten", ["gradient", "momentum"])
def test_whitening_takes_steps_of_adams_size_in_every_entry(whiten):
    scales = torch.logspace(-4, -2, 8)[:, None] * torch.logspace(0, 1, 6)
    x = nn.Parameter(torch.zeros(8, 6))
    optimizer, steps = PSGD([x], 1.0, whiten=whiten, preconditioner_lr=0.1), []
    for _ in range(2000):
        x.data.zero_()
        step_with(optimizer, [x], [scales * torch.randn_like(x)])
        steps.append(x.detach().clone())
    assert_close(torch.stack(steps[1000:]).std(0) / math.sqrt(0.1 / 1.9), torch.ones(8, 6), 0.2)


@every_group
def test_complex_and_scalar_parameters(name):
    z, scalar = (
        nn.Parameter(torch.zeros(3, 2, dtype=torch.complex128)),
        nn.Parameter(torch.tensor(0.0, dtype=DOUBLE)),
    )
    matrix, target = torch.randn(8, 3, dtype=torch.complex128), torch.randn_like(z)
    optimizer = PSGD([z, scalar], 0.5, name, "newton", momentum=0.5)
    minimise(optimizer, lambda: (matrix @ (z - target)).abs().square().sum() + (scalar - 2) ** 2, 200)
    assert_close([z, scalar], [target, torch.tensor(2.0, dtype=DOUBLE)], 1e-7)


def test_axes_are_dense_where_affordable():
    params = [nn.Parameter(torch.ones(shape)) for shape in [(100, 10), (2000, 1, 3), (7,)]]
    optimizer = PSGD(params, momentum=0)
    expected = [{"q0": (100, 100), "q1": (10, 10)}, {"q0": (2000,), "q1": (3, 3)}, {"q0": (7, 7)}]
    assert [shapes(optimizer, param) for param in params] == expected
    assert shapes(PSGD(params, momentum=0, max_dense_bytes=400), params[0]) == {"q0": (100,), "q1": (10, 10)}


def test_spanning():
    params = [nn.Parameter(torch.ones(shape)) for shape in [(2, 3), (4,)]]
    spanning, apart = (PSGD(params, preconditioner="dense", momentum=0, span=span) for span in (None, False))
    assert [shapes(spanning, param) for param in params] == [{"q": (10, 10)}, {}]
    assert [shapes(apart, param) for param in params] == [{"q": (6, 6)}, {"q": (4, 4)}]


def test_an_affine_pair_steps_as_one_matrix():
    conv = nn.Conv1d(2, 3, 2, dtype=DOUBLE)

    def joined(weight, bias):
        return torch.cat([weight.flatten(1), bias[:, None]], 1)

    matrix = nn.Parameter(joined(conv.weight, conv.bias).detach())
    paired, whole = PSGD(conv.parameters(), 0.1, affine_pairs=psgd.affine_pairs(conv)), PSGD([matrix], 0.1)
    for _ in range(5):
        gradients = [torch.randn_like(conv.weight), torch.randn_like(conv.bias)]
        step_with(paired, [conv.weight, conv.bias], gradients)
        step_with(whole, [matrix], [joined(*gradients)])
    assert_close(joined(conv.weight, conv.bias), matrix)


def test_affine_pairs_are_found():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(2, 2),
            "tied": nn.Linear(2, 2),
            "no_bias": nn.Linear(2, 2, bias=False),
            "frozen": nn.Linear(2, 2).requires_grad_(False),
            "constrained": rt.constrain(nn.Linear(3, 2), "weight", rt.Stiefel()),
            "transposed": nn.ConvTranspose1d(2, 3, 1),
            "conv": nn.Conv2d(2, 3, 1),
            "rnn": nn.RNN(2, 3),
            "gru": nn.GRUCell(2, 3),
            "lstm": nn.LSTM(2, 3, proj_size=2),
        }
    )
    model.tied.weight = model.linear.weight
    names = {param: name for name, param in model.named_parameters()}
    pairs = psgd.affine_pairs(model)
    assert all(names[bias] == names[weight].replace("weight", "bias") for weight, bias in pairs)
    assert [names[weight] for weight, _ in pairs] == [
        *("linear.weight", "conv.weight", "rnn.weight_ih_l0", "rnn.weight_hh_l0"),
        *("gru.weight_ih", "gru.weight_hh", "lstm.weight_ih_l0", "lstm.weight_hh_l0"),
    ]
    assert shapes(PSGD(model.parameters(), affine_pairs=pairs), model.lstm.weight_hh_l0)["q1"] == (3, 3)


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("kron", "q0", {}),
        pytest.param("kron", "q0", {"max_dense_size": 4}, marks=pytest.mark.slow),
        ("diag", "q", {}),
    ],
)
def test_a_sparse_table_learns_a_scale_for_each_row(name, rows, options):
    table, scales = nn.Parameter(torch.zeros(6, 4)), torch.logspace(-2, 1, 6)
    optimizer = PSGD([table], preconditioner=name, preconditioner_lr=0.05, **options)
    for touched in torch.stack([torch.randperm(5)[:3] for _ in range(2500)]):
        step_with(
            optimizer, [table], [sparse_rows(touched, scales[touched, None] * torch.randn(3, 4), table.shape)]
        )
    factor = optimizer.state[table][rows].reshape(6, -1)
    whitened = factor[:5].square().mean(1) * scales[:5]
    assert whitened.max() / whitened.min() < 1.5
    assert (factor[5] == 1).all()
    assert not table[5].any()


def test_updates_are_clipped():
    x = nn.Parameter(torch.zeros(400, dtype=DOUBLE))
    gradient = torch.ones_like(x).index_fill(0, torch.tensor(0), 1e3)
    step_with(PSGD([x], 1.0, momentum=0, preconditioner_lr=0, initial_scale=1.0), [x], [gradient])
    assert x[0] == -10
    assert_close(x[1], -2 / gradient.square().mean().sqrt())
    x.data.zero_()
    PSGD([x], 30.0, fit="newton").step(lambda: (x - 100).square().sum())
    assert_close(x.norm().item(), 1.0)


@every_group
def test_the_scale_waits_for_a_first_nonzero_gradient(name):
    x = nn.Parameter(torch.zeros(5, 4))
    optimizer = PSGD([x], 1.0, name, momentum=0, preconditioner_lr=0.1)
    for _ in range(200):
        step_with(optimizer, [x], [torch.zeros_like(x)])
    step_with(optimizer, [x], [1e-4 * torch.randn_like(x)])
    assert 0.4 < x.square().mean().sqrt() < 1.2


def test_the_update_probability_follows_its_schedule():
    x, calls = nn.Parameter(torch.ones(2)), []
    optimizer = PSGD([x], fit="newton", update_hold_steps=100, update_decay=0.1, min_update_probability=0.2)
    for _ in range(1200):
        calls.append(0)

        def loss():
            calls[-1] += 1
            return x.square().sum()

        optimizer.step(closure_of(optimizer, loss, True))
    assert calls[:100] == [2] * 100
    assert 160 < calls[200:].count(2) < 240


@every_group
@both_closures
def test_newton_resumes_exactly_and_keeps_to_its_own_generator(name, calls_backward):
    params = [SPACES["stiefel"].parameter(), nn.Parameter(torch.randn(3, dtype=DOUBLE))]
    global_state = torch.get_rng_state()

    def run(optimizer, params):
        minimise(optimizer, lambda: (params[0] @ params[1]).cos().sum(), 6, calls_backward)

    options = {"fit": "newton", "update_hold_steps": 1, "update_decay": 0.1}
    optimizer = PSGD(params, 0.1, name, seed=5, **options)
    run(optimizer, params)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed_params, reseeded_params = copy.deepcopy(params), copy.deepcopy(params)
    resumed, reseeded = PSGD(resumed_params), PSGD(reseeded_params)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    reseeded.load_state_dict(optimizer.state_dict())
    reseeded.param_groups[0]["seed"] = 6
    for pair in ((optimizer, params), (resumed, resumed_params), (reseeded, reseeded_params)):
        run(*pair)
    assert_close(resumed_params, params, 0)
    assert not torch.equal(reseeded_params[0], params[0])
    assert torch.equal(torch.get_rng_state(), global_state)


def test_groups_mix_fits_and_stacked_parameters_each_learn_their_own_hessian():
    table = nn.Embedding(5, 3, sparse=True, dtype=DOUBLE)
    together = [nn.Parameter(torch.randn(3, 4, dtype=DOUBLE)) for _ in range(2)]
    targets = torch.randn(5, 3, dtype=DOUBLE)
    optimizer = PSGD(
        [{"params": table.parameters(), "lr": 0.1}, {"params": together, "fit": "newton", "lr": 0.5}]
    )

    def loss():
        return (
            (table(torch.arange(5)) - targets).square().sum()
            + together[0].square().sum()
            + 1e4 * together[1].square().sum()
        )

    minimise(optimizer, loss, 400, decay=0.01)
    assert_close(table.weight, targets, 1e-2)
    gains = [optimizer.state[param]["gain"] for param in together]
    for param, gain, curvature in zip(together, gains, (2, 2e4), strict=True):
        q0, q1 = optimizer.state[param]["q0"], optimizer.state[param]["q1"]
        assert_close(curvature * gain * torch.kron(q0.T @ q0, q1.T @ q1), torch.eye(12, dtype=DOUBLE), 1e-4)


def test_one_cycle_schedules_momentum():
    x = SPACES["sphere"].parameter(2)
    other = twin(x)
    scheduled, by_hand = PSGD([x]), PSGD([other])
    schedule = torch.optim.lr_scheduler.OneCycleLR(scheduled, 0.1, total_steps=30)
    for gradient in torch.randn(29, *x.shape, dtype=DOUBLE):
        by_hand.param_groups[0]["lr"] = scheduled.param_groups[0]["lr"]
        step_with(scheduled, [x], [gradient])
        step_with(by_hand, [other], [gradient])
        schedule.step()
    assert (x - other).abs().max() > 1e-4


def layer_and_pair(**options):
    layer = nn.Linear(2, 2)
    return PSGD(layer.parameters(), affine_pairs=psgd.affine_pairs(layer), **options)


def split_pair():
    layer = nn.Linear(2, 2)
    return PSGD([{"params": [layer.weight]}, {"params": [layer.bias]}], affine_pairs=psgd.affine_pairs(layer))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: PSGD(nn.Linear(1000, 1000).parameters(), preconditioner="dense"),
            r"1,001,000 entries.*GiB.*'kron' or 'lra'",
        ),
        (lambda: layer_and_pair(preconditioner="cholesky"), "preconditioner must be"),
        (lambda: layer_and_pair(fit="fisher"), "fit must be"),
        (lambda: layer_and_pair(fit="newton", whiten="gradient"), "whitens nothing"),
        (lambda: layer_and_pair(preconditioner="xmat", span=False, update="triangular"), "no use for update"),
        (lambda: layer_and_pair(preconditioner="diag", update="bounded"), "no use for update"),
        (lambda: layer_and_pair(rank=3), "no use for rank"),
        (lambda: layer_and_pair(span=True), "cannot span"),
        (lambda: layer_and_pair(preconditioner="lra"), "span=False"),
        (lambda: layer_and_pair(preconditioner_lr=2), "preconditioner_lr"),
        (split_pair, "same parameter group"),
        (
            lambda: PSGD(nn.Linear(2, 2).parameters(), affine_pairs=psgd.affine_pairs(nn.Linear(2, 2))),
            "not given",
        ),
        (lambda: PSGD(nn.Linear(2, 2).parameters(), affine_pairs=True), "list of"),
    ],
)
def test_refused_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("options", "closure", "message"),
    [
        ({"fit": "newton"}, None, r"step\(closure\)"),
        ({"fit": "newton"}, lambda loss: loss.item(), "no gradient"),
        ({"fit": "newton"}, lambda loss: loss.expand(2), "one number"),
        ({"fit": "newton"}, lambda loss: loss, 'sparse.*fit="whiten"'),
        *(
            ({"preconditioner": name}, lambda loss: loss, "sparse.*'kron' or 'diag'")
            for name in ("dense", "lra", "xmat")
        ),
    ],
)
def test_refused_at_the_step(options, closure, message):
    table = nn.Embedding(4, 2, sparse=True)
    start, optimizer = table.weight.detach().clone(), PSGD(table.parameters(), **options)
    with pytest.raises(ValueError, match=message):
        optimizer.step(closure and (lambda: closure(table(torch.tensor([1])).sum())))
    assert torch.equal(table.weight, start)


@every_group
@pytest.mark.parametrize("jump", [1e14, 1e25])
def test_exploding_gradients_leave_the_preconditioner_finite_and_it_adapts(name, jump):
    x = nn.Parameter(torch.zeros(5, 4))
    optimizer = PSGD([x], 1.0, name, momentum=0, min_update_probability=1, bound_decay=0.5)
    for scale in [1e-6] * 20 + [jump] * 300:
        x.data.zero_()
        step_with(optimizer, [x], [scale * torch.randn_like(x)])
        assert x.abs().max() <= 10
    assert x.square().mean().sqrt() > 0.3
    assert all(value.isfinite().all() for value in state_tensors(optimizer, x).values())


def test_a_hessian_that_is_not_finite_falls_back_to_differences():
    x = nn.Parameter(torch.zeros(3))
    with pytest.warns(UserWarning, match="not finite"):
        PSGD([x], fit="newton").step(lambda: (x - 1).square().sum() + 0.1 * x.norm())
    assert (x > 0).all()


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_bounded_update_finds_the_inverse_hessian_from_probes_of_any_size(scale):
    preconditioner = psgd.Preconditioner(4, update="bounded", dtype=torch.float64)
    curvatures = torch.arange(1.0, 5).double()
    for v in scale * torch.randn(300, 4).double():
        preconditioner.fit(v, curvatures * v, 0.3)
    assert_close(preconditioner.matrix(), curvatures.reciprocal().diag(), 1e-4)


@pytest.mark.parametrize("value", [0.0, math.inf, math.nan])
def test_a_sample_without_information_fits_nothing(value):
    preconditioner = psgd.Preconditioner(3)
    for _ in range(2):
        before = preconditioner.matrix()
        preconditioner.whiten(torch.full((3,), value))
        assert torch.equal(preconditioner.matrix(), before)
        preconditioner.whiten(torch.randn(3))
        assert not torch.equal(preconditioner.matrix(), before)


def test_a_replay_leaves_running_statistics_as_one_run_does():
    model, batch = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(8, 3)
    once = copy.deepcopy(model)
    once(batch)
    minimise(PSGD(model.parameters(), fit="newton"), lambda: model(batch).sin().sum(), 1, calls_backward=True)
    assert_close(list(model.buffers()), list(once.buffers()), 0)


def test_closures_that_would_mislead_are_named():
    model, batch = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), torch.randn(8, 3, requires_grad=True)
    optimizer = PSGD(model.parameters(), fit="newton")
    with pytest.raises(ValueError, match="autocast"):
        minimise(
            optimizer, torch.autocast("cpu")(lambda: model(batch).square().sum()), 1, calls_backward=True
        )
    with pytest.raises(ValueError, match="use_reentrant"):
        minimise(optimizer, lambda: model[1](checkpoint(model[0], batch, use_reentrant=True)).sum(), 1)
    with pytest.warns(UserWarning, match="return the loss"):
        optimizer.step(lambda: None)


def test_whitening_takes_a_loss_that_was_differentiated_before_the_step():
    x = nn.Parameter(torch.ones(2))
    loss = x.square().sum()
    loss.backward()
    x.grad[0] = 0
    assert PSGD([x], preconditioner="diag").step(lambda: loss) is loss
    assert x[0] == 1
    assert x[1] < 1


@pytest.mark.parametrize("backward_first", ["once", "into a new grad", "into the same grad"])
def test_whitening_steps_along_a_grad_once_and_then_differentiates_the_closure(backward_first):
    x, y = (nn.Parameter(torch.tensor([3.0, -2.0])) for _ in range(2))
    optimizer, reference = (PSGD([param], lr=0.1, seed=0) for param in (x, y))
    for step in range(4):
        if not step or backward_first != "once":
            optimizer.zero_grad(set_to_none=backward_first == "into a new grad")
            x.square().sum().backward()
        # Where `backward` came first, the closure's own gradient would be another.
        optimizer.step(lambda: x.square().sum() if backward_first == "once" else x.sum())
        step_with(reference, [y], [2 * y.detach()])
    assert x.equal(y)


def test_a_default_may_serve_only_some_groups():
    a, b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    optimizer = PSGD(
        [{"params": [a], "preconditioner": "diag"}, {"params": [b]}], max_dense_size=2, momentum=0
    )
    assert shapes(optimizer, b) == {"q0": (3,)}
    with pytest.raises(ValueError, match="no use for rank"):
        PSGD([{"params": [a], "rank": 2}, {"params": [b], "preconditioner": "lra"}])
