"""An Adam step on matrix manifolds in float32, against geoopt and POGO."""

from typing import NamedTuple

import geoopt
import pogo
import torch
from pogo.base import VectorAdam
from timing import interleaved_medians, start_report, table_row

import riemtorch as rt


class Workload(NamedTuple):
    manifold: str
    count: int
    shape: tuple[int, ...]
    target: float


WORKLOADS = [
    Workload("EuclideanStiefel", 1024, (16, 4), 20),
    Workload("EuclideanStiefel", 64, (128, 32), 4),
    Workload("EuclideanStiefel", 4, (1024, 256), 1.2),
    Workload("CanonicalStiefel", 1, (2048, 32), 100),
    Workload("SymmetricPositiveDefinite", 1, (2048, 8, 8), 5),
]


def measure(workload: Workload) -> dict[str, float]:
    starts = getattr(rt, workload.manifold)().random(workload.count, *workload.shape).detach()
    params, steps = {}, {}
    for library in (geoopt, rt):
        manifold = getattr(library, workload.manifold)()
        own = [library.ManifoldParameter(start.contiguous().clone(), manifold=manifold) for start in starts]
        params[library.__name__], steps[library.__name__] = (
            own,
            library.optim.RiemannianAdam(own, lr=1e-3).step,
        )
    if workload.manifold == "EuclideanStiefel":  # POGO has no other metric
        params["POGO"] = [torch.nn.Parameter(start.contiguous().clone()[None]) for start in starts]
        steps["POGO"] = pogo.POGO(params["POGO"], VectorAdam(), 1e-3, rows=False).step

    def next_gradient(name: str) -> None:
        for param in params[name]:
            param.grad = torch.randn(param.shape)

    times = interleaved_medians(steps, next_gradient, rounds=7, calls=4)
    for param in params["riemtorch"]:
        param.manifold.assert_check_point_on_manifold(param)
    return times


def main() -> None:
    start_report("Workload", "geoopt", "POGO", "riemtorch", "Ratio", "Target")
    for workload in WORKLOADS:
        times = measure(workload)
        name = f"{workload.manifold}, {workload.count:,} of {'×'.join(map(str, workload.shape))}"
        table_row(name, times, ("geoopt", "POGO"), workload.target)


if __name__ == "__main__":
    main()
