"""One Adam step in float32, against geoopt."""

import itertools
from typing import NamedTuple

import geoopt
import torch
from timing import interleaved_medians, start_report, table_row

import riemtorch as rt


class Workload(NamedTuple):
    manifold: str
    shape: tuple[int, int]
    touched: int | None
    target: int


WORKLOADS = [
    Workload("PoincareBall", (100_000, 10), None, 10),
    Workload("Lorentz", (100_000, 65), None, 30),
    Workload("Sphere", (50_000, 128), None, 10),
    Workload("PoincareBall", (82_115, 10), 520, 10),
    Workload("Lorentz", (1_000_000, 33), 13_312, 5),
]


def gradient(workload: Workload) -> torch.Tensor:
    if workload.touched is None:
        return torch.randn(workload.shape)
    rows = torch.randint(workload.shape[0], (1, workload.touched))
    values = torch.randn(workload.touched, workload.shape[1])
    return torch.sparse_coo_tensor(rows, values, workload.shape, check_invariants=False)


def measure(workload: Workload) -> dict[str, float]:
    start = getattr(rt, workload.manifold)().random(workload.shape).detach()
    sparse = workload.touched is not None
    params, steps = [], {}
    for library in (geoopt, rt):
        params.append(
            library.ManifoldParameter(start.clone(), manifold=getattr(library, workload.manifold)())
        )
        kind = library.optim.SparseRiemannianAdam if sparse else library.optim.RiemannianAdam
        steps[library.__name__] = kind(params[-1:], lr=1e-3).step
    dense = itertools.cycle([] if sparse else [gradient(workload) for _ in range(3)])

    def next_gradient(_: str) -> None:
        # Sparse rows are drawn anew, so that they are not in the cache. geoopt overwrites a dense gradient.
        params[0].grad = params[1].grad = gradient(workload) if sparse else next(dense).clone()

    times = interleaved_medians(steps, next_gradient, rounds=7, calls=30 if sparse else 5)
    if not all(param.isfinite().all() for param in params):
        raise RuntimeError(f"{workload} diverged, so its times mean nothing")
    return times


def main() -> None:
    start_report("Workload", "geoopt", "riemtorch", "Ratio", "Target")
    for workload in WORKLOADS:
        times = measure(workload)
        name = f"{workload.manifold} {workload.shape[0]:,}×{workload.shape[1]}"
        name = f"dense {name}" if workload.touched is None else f"sparse {name}, {workload.touched:,} rows"
        table_row(name, times, ("geoopt",), workload.target)


if __name__ == "__main__":
    main()
