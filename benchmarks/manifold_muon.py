"""Muon's usual direction against `use_muon="steepest"`, on a character-level transformer with constrained weights.

Each takes the best of four learning rates on a seed of its own. The usual direction, whose steps are
cheaper, also gets a run that is twice as long. It runs on one thread.
"""

import argparse
import statistics
import time

import torch
from language_model import Transformer
from timing import machine, timed_training

import riemtorch as rt

SEEDS, TUNING_SEED, ADAM_LR = (0, 1, 2), 3, 8e-3
RATES = (0.0075, 0.015, 0.03, 0.06)
MANIFOLDS = {"Stiefel": rt.Stiefel(), "Sphere": rt.Sphere()}


def train(
    manifold: rt.Manifold, use_muon: bool | str, lr: float, steps: int, seed: int
) -> tuple[float, float]:
    """The final validation loss, and the processor's seconds of training."""
    torch.manual_seed(seed)
    model = Transformer()
    hidden = {name: param for name, param in model.blocks.named_parameters() if param.ndim == 2}
    for name in hidden:
        rt.constrain(model.blocks, name, manifold)
    others = [param for param in model.parameters() if rt.manifold_of(param) is None]
    groups = [
        {"params": hidden.values(), "lr": lr, "use_muon": use_muon},
        {"params": others, "lr": ADAM_LR, "use_muon": False},
    ]
    optimizer = rt.optim.Muon(groups, weight_decay=0.0, ns_bfloat16=False)
    return timed_training(model, optimizer, steps, 20, time.process_time)


def tune(name: str, use_muon: bool | str, steps: int) -> float:
    return min(RATES, key=lambda lr: train(MANIFOLDS[name], use_muon, lr, steps, TUNING_SEED)[0])


def report(name: str, use_muon: bool | str, lr: float, steps: int) -> None:
    runs = (train(MANIFOLDS[name], use_muon, lr, steps, seed) for seed in SEEDS)
    losses, seconds = zip(*runs, strict=True)
    shown = ", ".join(f"{loss:.3f}" for loss in losses)
    print(
        f"| {name} | {use_muon!r} | {steps} | {lr} | {shown} | {statistics.mean(seconds):.0f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--manifolds", nargs="+", choices=MANIFOLDS, default=list(MANIFOLDS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    columns = "Weights", "`use_muon`", "Steps", "lr", "Validation loss", "Seconds"
    print(f"{machine()}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in args.manifolds:
        report(name, "steepest", tune(name, "steepest", args.steps), args.steps)
        lr = tune(name, True, args.steps)
        for steps in (args.steps, 2 * args.steps):
            report(name, True, lr, steps)


if __name__ == "__main__":
    main()
