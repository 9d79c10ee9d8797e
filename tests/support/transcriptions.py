"""The rules' formulas in plain NumPy, for one plain tensor. Each yields the point after each step."""

import itertools

import numpy as np
import torch
from torch import nn


def trajectory(make, start, gradients):
    """The same from an optimizer. A gradient may be a NumPy array or a tensor."""
    param = nn.Parameter(torch.tensor(start))
    optimizer, points = make([param]), []
    for gradient in gradients:
        param.grad = torch.as_tensor(gradient).clone()
        optimizer.step()
        points.append(param.detach().numpy().copy())
    return np.array(points)


def problem(shape, steps, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=shape), random.normal(size=(steps, *shape))


def gram(g, axis):
    others = [i for i in range(g.ndim) if i != axis]
    return np.tensordot(g, g, (others, others))


def along(matrix, g, axis):
    return np.moveaxis(np.tensordot(matrix, g, (1, axis)), 0, axis)


def power(matrix, exponent, eps):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values + eps, eps) ** exponent @ vectors.T


def lamb(x, gradients, lr, betas, eps, weight_decay, bias_correction, rescale_grad, clip_gradient, **bounds):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        g = (
            rescale_grad * g
            if clip_gradient is None
            else np.clip(rescale_grad * g, -clip_gradient, clip_gradient)
        )
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        r1 = np.linalg.norm(x)
        if bias_correction:
            u = m / (1 - betas[0] ** t) / np.sqrt(v / (1 - betas[1] ** t) + eps) + weight_decay * x
        else:
            u = m / (np.sqrt(v) + eps) + weight_decay * x
            r1 = np.clip(r1, bounds.get("lower_bound", 0), bounds.get("upper_bound", np.inf))
        r2 = np.linalg.norm(u)
        x = x - lr * (r1 / r2 if r1 and r2 else 1) * u
        yield x


def muon(x, gradients, lr, weight_decay, momentum, nesterov, ns_steps, adjust_lr_fn):
    m = 0
    for g in gradients:
        m = momentum * m + (1 - momentum) * g
        u = ((1 - momentum) * g + momentum * m if nesterov else m).reshape(len(g), -1)
        left, s, right = np.linalg.svd(u / max(np.linalg.norm(u), 1e-7), full_matrices=False)
        for _ in range(ns_steps):  # the iteration acts on the singular values alone
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        rows, columns = u.shape
        scale = (
            0.2 * max(rows, columns) ** 0.5
            if adjust_lr_fn == "match_rms_adamw"
            else max(1, rows / columns) ** 0.5
        )
        x = (1 - lr * weight_decay) * x - lr * scale * (left * s @ right).reshape(g.shape)
        yield x


def soap(x, gradients, axes, lr, betas, weight_decay, statistics_beta, precondition_frequency, eps=1e-8):
    beta = betas[1] if statistics_beta is None else statistics_beta
    statistics = {i: (1 - beta) * gram(gradients[0], i) for i in axes}
    bases = {i: np.linalg.eigh(statistics[i])[1][:, ::-1] for i in axes}
    m = v = np.zeros_like(x)
    yield x

    def rotate(a, back=False):
        for i in axes:
            a = along(bases[i] if back else bases[i].T, a, i)
        return a

    for t, g in enumerate(gradients[1:], 1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * rotate(g) ** 2
        d = rotate(rotate(m) / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps), back=True)
        x = (1 - lr * weight_decay) * x - lr * d
        for i in axes:
            statistics[i] = beta * statistics[i] + (1 - beta) * gram(g, i)
            if t % precondition_frequency == 0:
                order = np.argsort(-np.diag(bases[i].T @ statistics[i] @ bases[i]))
                v, bases[i] = np.take(v, order, i), np.linalg.qr(statistics[i] @ bases[i][:, order])[0]
        yield x


def shampoo(
    x,
    gradients,
    diagonal_axes=(),
    lr=0.01,
    momentum=0.9,
    weight_decay=0.0,
    graft="adagrad",
    initial_accumulator_value=0.0,
    statistics_beta=1.0,
    statistics_frequency=1,
    precondition_frequency=1,
    async_delay=0,
    start_preconditioning_step=0,
    warmup_steps=None,
    matrix_eps=1e-12,
    exponent_multiplier=1.0,
    block_size=1024,
):
    start, beta, exponent = start_preconditioning_step, statistics_beta, -exponent_multiplier / (2 * x.ndim)
    warmup = start if warmup_steps is None else warmup_steps
    cuts = [
        [slice(None)] if i in diagonal_axes else [slice(j, j + block_size) for j in range(0, n, block_size)]
        for i, n in enumerate(x.shape)
    ]
    blocks = list(itertools.product(*cuts))
    keys = list(itertools.product(range(len(blocks)), range(x.ndim)))
    statistics, counts, roots, scheduled = dict.fromkeys(keys, 0), dict.fromkeys(keys, 0), None, {}
    square, slow, fast = initial_accumulator_value, 0, 0

    def root(key):
        return power(statistics[key] / (1 if beta == 1 else 1 - beta ** counts[key]), exponent, matrix_eps)

    for t, g in enumerate(gradients, 1):
        rate = {"adagrad": 1, "none": beta}.get(graft, 0.999)
        square = square + g**2 if rate == 1 else rate * square + (1 - rate) * g**2
        unbiased = square if rate == 1 else square / (1 - rate**t)
        plain = {"sgd": g, "adam": g, "rmsprop": g / (np.sqrt(square) + 1e-8)}.get(
            graft, g / np.sqrt(unbiased + 1e-30)
        )
        slow = momentum * slow + (1 - momentum) * plain
        d = slow / (1 - momentum**t) / (np.sqrt(unbiased) + 1e-8) if graft == "adam" else slow

        for b, i in keys:
            if i in diagonal_axes or (t - 1) % statistics_frequency == 0:
                new = gram(g[blocks[b]], i)
                new = np.diag(np.diag(new)) if i in diagonal_axes else new
                statistics[b, i] = beta * statistics[b, i] + (1 if beta == 1 else 1 - beta) * new
                counts[b, i] += 1
        if t > start and (t - start - 1) % precondition_frequency == 0:
            scheduled[t + async_delay] = {key: root(key) for key in keys}
        roots = scheduled.get(t, roots)

        if roots is not None:
            u = g.copy()
            for b, i in keys:
                u[blocks[b]] = along(root((b, i)) if i in diagonal_axes else roots[b, i], u[blocks[b]], i)
            for block in blocks if exponent_multiplier == 1 else ():
                ranks = [
                    n if i in diagonal_axes else min(n, u[block].size / n)
                    for i, n in enumerate(u[block].shape)
                ]
                bound = np.prod(ranks) ** (1 / x.ndim) * (1 if beta == 1 else (1 - beta**t) / (1 - beta))
                u[block] *= min(1, np.sqrt(bound) / np.linalg.norm(u[block]))
            fast = momentum * fast + (1 - momentum) * u
            w = np.clip((t - start) / warmup, 0, 1) if warmup else 1
            d = w * fast * (1 if graft == "none" else np.linalg.norm(d) / np.linalg.norm(fast)) + (1 - w) * d
        x = (1 - lr * weight_decay) * x - lr * d
        yield x


def kfac_factors(a, e, batch):
    """From rows of inputs and of output gradients."""
    return a.T @ a / len(a), batch * e.T @ e


def kfac_curvature(a_factor, g_factor, damping):
    """For [W | b] flattened by rows."""
    balance = np.sqrt(np.diag(a_factor).mean() / np.diag(g_factor).mean())
    return np.kron(
        g_factor + damping**0.5 / balance * np.eye(len(g_factor)),
        a_factor + damping**0.5 * balance * np.eye(len(a_factor)),
    )


def kfac(
    x,
    passes,
    lr,
    momentum,
    damping,
    factor_decay,
    factor_frequency,
    inverse_frequency,
    kl_clip,
    max_dense_size,
    last,
):
    """x is [W | b], and a pass is (rows of inputs, rows of output gradients, batch size).

    `last` has the passes of the model's last layer, which give the loss's unit.
    """
    m, sums, weight, size = 0, [0, 0], 0, 0
    squares = [batch * np.square(e).sum() for _, e, batch in last]
    for t, (a, e, batch) in enumerate(passes, 1):
        unit = np.sqrt(max(squares[0], size / (weight or 1)))
        if (t - 1) % factor_frequency == 0:
            new = [f if len(f) <= max_dense_size else np.diag(np.diag(f)) for f in kfac_factors(a, e, batch)]
            sums = [factor_decay * old + (1 - factor_decay) * f for old, f in zip(sums, new, strict=True)]
            weight = factor_decay * weight + 1 - factor_decay
            size = factor_decay * size + (1 - factor_decay) * squares[t - 1]
        if (t - 1) % inverse_frequency == 0:
            curvature = kfac_curvature(sums[0] / weight, sums[1] / weight / unit**2, damping)
        m = momentum * m + (1 - momentum) * (e.T @ a).ravel()
        mean = m / (1 - momentum**t) / unit
        d = np.linalg.solve(curvature, mean)
        x = x - lr * d.reshape(x.shape) * (
            1 if kl_clip is None else min(1, np.sqrt(kl_clip / (lr**2 * d @ mean)))
        )
        yield x
