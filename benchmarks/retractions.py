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
    target: float | None
    lr: float = 1e-3
    pogo: bool = True
    """Whether POGO runs too. It has no choice of metric, so its one step is the bar for both."""


WORKLOADS = [
    Workload("EuclideanStiefel", 1024, (16, 4), 30),
    Workload("EuclideanStiefel", 64, (128, 32), 4),
    Workload("EuclideanStiefel", 4, (1024, 256), 1.7),
    Workload("EuclideanStiefel", 1, (4096, 512), 1.7),
    Workload("EuclideanStiefel", 1, (1024, 1024), 1.4),
    Workload("CanonicalStiefel", 4, (1024, 256), 1.7),
    Workload("CanonicalStiefel", 1, (4096, 512), 1.7),
    Workload("CanonicalStiefel", 1, (1024, 1024), 1.4),
    # The longer a step, the more work its retraction takes.
    Workload("EuclideanStiefel", 4, (1024, 256), None, lr=1.0),
    Workload("EuclideanStiefel", 1, (1024, 1024), None, lr=1.0),
    Workload("CanonicalStiefel", 1, (2048, 32), 100, pogo=False),
    Workload("SymmetricPositiveDefinite", 1, (2048, 8, 8), 5, pogo=False),
]


def measure(workload: Workload) -> dict[str, float]:
    starts = getattr(rt, workload.manifold)().random(workload.count, *workload.shape).detach()
    params, steps = {}, {}
    for library in (geoopt, rt):
        manifold = getattr(library, workload.manifold)()
        own = [library.ManifoldParameter(start.contiguous().clone(), manifold=manifold) for start in starts]
        params[library.__name__], steps[library.__name__] = (
            own,
            library.optim.RiemannianAdam(own, lr=workload.lr).step,
        )
    if workload.pogo:
        params["POGO"] = [torch.nn.Parameter(start.contiguous().clone()[None]) for start in starts]
        steps["POGO"] = pogo.POGO(params["POGO"], VectorAdam(), workload.lr, rows=False).step

    def next_gradient(name: str) -> None:
        for param in params[name]:
            param.grad = torch.randn(param.shape)

    times = interleaved_medians(steps, next_gradient, rounds=7, calls=4)
    for param in params["riemtorch"]:
        param.manifold.assert_check_point_on_manifold(param)
        if workload.manifold.endswith("Stiefel"):
            x = param.detach().double()
            assert (x.mT @ x - torch.eye(x.shape[-1])).abs().max() < 1e-5
    return times


def main() -> None:
    start_report("Workload", "geoopt", "POGO", "riemtorch", "Ratio", "Target")
    for workload in WORKLOADS:
        times = measure(workload)
        name = f"{workload.manifold}, {workload.count:,} of {'×'.join(map(str, workload.shape))}"
        name += f", lr {workload.lr}" if workload.lr != 1e-3 else ""
        table_row(name, times, ("geoopt", "POGO"), workload.target)


if __name__ == "__main__":
    main()
