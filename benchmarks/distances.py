"""Forward and backward of `dist` and `cdist` in float32, against geoopt."""

from functools import partial
from typing import Any

import geoopt
import torch
from timing import interleaved_medians, start_report, table_row

import riemtorch as rt


def differentiate(manifold: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    torch.autograd.grad(manifold.dist(x, y).sum(), (x, y))


def differentiate_all_pairs(manifold: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    """geoopt has no `cdist`, so its users broadcast."""
    distances = manifold.cdist(x, y) if isinstance(manifold, rt.Manifold) else manifold.dist(x[:, None], y)
    torch.autograd.grad(distances.sum(), (x, y))


CASES = [
    ("50,000 pairs", differentiate, 50_000, {"PoincareBall": 10, "Lorentz": 11}, 2),
    ("512×512", differentiate_all_pairs, 512, {"PoincareBall": 64, "Lorentz": 65, "Sphere": 64}, None),
]


def main() -> None:
    start_report("Distance", "geoopt", "riemtorch", "Ratio", "Target")
    for label, work, count, sizes, target in CASES:
        for name, size in sizes.items():
            x, y = (getattr(rt, name)().random(count, size).detach().requires_grad_() for _ in range(2))
            calls = {
                library.__name__: partial(work, getattr(library, name)(), x, y) for library in (geoopt, rt)
            }
            times = interleaved_medians(calls, lambda _: None, rounds=9, calls=5)
            table_row(f"{name}, {label}", times, ("geoopt",), target)


if __name__ == "__main__":
    main()
