"""Forward and backward of `dist` on 50,000 pairs in 10 dimensions, in float32, against geoopt."""

from functools import partial
from typing import Any

import geoopt
import torch
from timing import interleaved_medians, start_report, table_row

import riemtorch as rt


def differentiate(manifold: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    torch.autograd.grad(manifold.dist(x, y).sum(), (x, y))


def main() -> None:
    start_report("Distance", "geoopt", "riemtorch", "Ratio", "Target")
    for name, size in (("PoincareBall", 10), ("Lorentz", 11)):
        x, y = (getattr(rt, name)().random(50_000, size).detach().requires_grad_() for _ in range(2))
        calls = {
            library.__name__: partial(differentiate, getattr(library, name)(), x, y)
            for library in (geoopt, rt)
        }
        table_row(name, interleaved_medians(calls, lambda _: None, rounds=9, calls=5), ("geoopt",), 2)


if __name__ == "__main__":
    main()
