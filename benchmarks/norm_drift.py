"""How far the norms of `FixedNorm` drift. Nothing stores them, so every rounding counts."""

import argparse

import torch

import riemtorch as rt


class PlainlyRounded(rt.FixedNorm):
    """What rounding each entry to its nearest neighbor would do."""

    cast = rt.Manifold.cast


RIEMANNIAN, ADAMW = rt.optim.RiemannianAdam, torch.optim.AdamW
# A manifold, the dtype, an optimizer with its options, and the share of the steps that it takes.
CASES = [
    (rt.FixedNorm(), torch.float32, RIEMANNIAN, {"lr": 1e-3, "fused": True}, 1),
    (rt.FixedNorm(), torch.float32, RIEMANNIAN, {"lr": 1e-3, "fused": False}, 0.1),
    (rt.FixedNorm(), torch.bfloat16, RIEMANNIAN, {"lr": 1e-3}, 0.02),
    (rt.FixedNorm(), torch.bfloat16, ADAMW, {"lr": 3e-5}, 0.02),
    (PlainlyRounded(), torch.bfloat16, ADAMW, {"lr": 3e-5}, 0.02),
]


def drift(
    manifold: rt.Manifold, dtype: torch.dtype, kind: type, options: dict, steps: int, width: int
) -> float:
    """The largest relative change of a row's norm, under a steady gradient plus as much noise."""
    start, pull = (0.02 * torch.randn(4, width)).to(dtype), torch.randn(4, width)
    x = rt.ManifoldParameter(start.clone(), manifold)
    optimizer = kind([x], **options)
    for _ in range(steps):
        x.grad = (pull + torch.randn_like(pull)).to(dtype)
        optimizer.step()
    return (x.detach().double().norm(dim=1) / start.double().norm(dim=1) - 1).abs().max().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    most = parser.parse_args().steps
    torch.manual_seed(0)
    for manifold, dtype, kind, options, share in CASES:
        steps = round(most * share)
        found = {n: f"{drift(manifold, dtype, kind, options, steps, n):.1e}" for n in (8, 64, 768)}
        print(f"{manifold!r}, {dtype}, {kind.__name__} {options}, {steps} steps: {found}", flush=True)
