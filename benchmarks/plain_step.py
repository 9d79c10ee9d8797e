"""A step on the 48 plain tensors of a transformer, against torch, pytorch-optimizer and HeavyBall.

All have their default options. A sample is the mean of ten steps, so that it holds SOAP's refresh.
"""

import argparse
from collections.abc import Callable
from functools import partial

import heavyball
import pytorch_optimizer
import torch
from timing import interleaved_medians, start_report, table_row

import riemtorch as rt

WIDTH, LAYERS, STEPS = 128, 6, 10
# Attention's two matrices and the MLP's two, each with its bias.
MATRICES = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
SHAPES = LAYERS * [shape for matrix in MATRICES for shape in (matrix, matrix[:1])]
Maker = Callable[..., torch.optim.Optimizer]
CONTESTS: dict[str, tuple[Maker, Maker, Maker | None, float]] = {
    "Adam": (rt.optim.RiemannianAdam, partial(torch.optim.Adam, fused=True), heavyball.AdamW, 0.9),
    "LAMB": (rt.optim.LAMB, pytorch_optimizer.Lamb, None, 1.2),
    "Kronecker PSGD": (rt.optim.PSGD, pytorch_optimizer.Kron, heavyball.PSGDKron, 2.5),
    "SOAP": (rt.optim.SOAP, pytorch_optimizer.SOAP, heavyball.SOAP, 1.5),
}


def stepper(make: Maker) -> Callable[[], None]:
    params = [torch.nn.Parameter(0.02 * torch.randn(shape)) for shape in SHAPES]
    gradients = [[1e-3 * torch.randn(shape) for shape in SHAPES] for _ in range(STEPS)]
    optimizer = make(params, lr=1e-3)

    def steps() -> None:
        for own in gradients:
            for param, gradient in zip(params, own, strict=True):
                param.grad = gradient
            optimizer.step()

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--heavyball", action="store_true", help="time it too; it first compiles for minutes")
    arguments = parser.parse_args()
    start_report("Optimizer", "Peer", "HeavyBall", "riemtorch", "Ratio", "Target")
    for name in arguments.only:
        ours, peer, third, target = CONTESTS[name]
        makers = {"peer": peer, "riemtorch": ours} | (
            {"HeavyBall": third} if third and arguments.heavyball else {}
        )
        steps = {who: stepper(make) for who, make in makers.items()}
        times = interleaved_medians(steps, lambda _: None, rounds=5 if "PSGD" in name else 11, calls=1)
        table_row(
            name, {who: time / STEPS for who, time in times.items()}, ("peer", "HeavyBall"), target, "peer"
        )


if __name__ == "__main__":
    main()
