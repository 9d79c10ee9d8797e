"""PSGD with every default, against AdamW tuned on a fourth seed, on a character-level transformer.

Both use one schedule: 50 steps of warm-up, and linear decay over the second half. PSGD also gets a
run that is a fifth shorter, with the schedule shortened to match.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
from language_model import Transformer
from timing import THREADS, machine

import riemtorch as rt

STEPS, SEEDS, TUNING_SEED = 900, (0, 1, 2), 3
ADAMW_GRID = [{"lr": lr, "betas": (0.9, beta2)} for lr in (2e-3, 4e-3, 8e-3, 16e-3) for beta2 in (0.95, 0.99)]


def train(make: Callable[..., torch.optim.Optimizer], steps: int, seed: int) -> tuple[float, float]:
    """The final validation loss, and the seconds of training."""
    torch.manual_seed(seed)
    model = Transformer()
    optimizer = make(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 1, 2 * (1 - step / steps))
    )
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model.training_loss().backward()
        optimizer.step()
        schedule.step()
    seconds, loss = time.perf_counter() - start, model.validation_loss()
    return loss if math.isfinite(loss) else math.inf, seconds


def main() -> None:
    torch.set_num_threads(THREADS)
    tuned = min(
        ADAMW_GRID, key=lambda options: train(partial(torch.optim.AdamW, **options), STEPS, TUNING_SEED)
    )
    print(f"{machine()}\n\n| Optimizer | Steps | Validation loss | Seconds |\n|---|---|---|---|")
    for name, make, steps in (
        (f"AdamW {tuned}", partial(torch.optim.AdamW, **tuned), STEPS),
        ("PSGD", rt.optim.PSGD, STEPS * 4 // 5),
        ("PSGD", rt.optim.PSGD, STEPS),
    ):
        losses, seconds = zip(*(train(make, steps, seed) for seed in SEEDS), strict=True)
        shown = ", ".join(f"{loss:.3f}" for loss in losses), ", ".join(f"{spent:.0f}" for spent in seconds)
        print(f"| {name} | {steps} | {shown[0]} | {shown[1]} |", flush=True)


if __name__ == "__main__":
    main()
