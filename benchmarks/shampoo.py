"""Loss and processor time of Shampoo's settings, beside AdamW's, on a transformer and a CNN."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from language_model import Transformer
from sklearn.datasets import load_digits
from timing import machine
from torch import Tensor, nn

import riemtorch as rt

Maker = Callable[..., torch.optim.Optimizer]


class CNN(nn.Sequential):
    """Classifies 8×8 digits under fresh noise, which keeps it from learning them by heart."""

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GELU()),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.GELU(), nn.Flatten(), nn.Linear(512, 10)),
        )
        digits = load_digits()
        self.images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 0.6
        self.labels = torch.tensor(digits.target)

    def loss(self, chosen: Tensor, generator: torch.Generator | None = None) -> Tensor:
        noise = 0.5 * torch.randn(len(chosen), 1, 8, 8, generator=generator)
        return nn.functional.cross_entropy(self(self.images[chosen] + noise), self.labels[chosen])

    def training_loss(self) -> Tensor:
        return self.loss(torch.randint(len(self.labels), (128,)))

    @torch.no_grad()
    def validation_loss(self) -> float:
        """On the same digits, with other noise."""
        return self.loss(torch.arange(len(self.labels)).repeat(4), torch.Generator().manual_seed(0)).item()


def train(network: type, make: Maker, lr: float, steps: int, seed: int) -> tuple[float, float, float]:
    """The validation loss, the seconds, and those in `step`. The lr rises for 20 steps and then falls to 0."""
    torch.manual_seed(seed)
    model = network()
    optimizer = make(model.parameters(), lr=lr, weight_decay=0.0)
    model.training_loss()  # reads the data
    start, stepping = time.process_time(), 0.0
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 20, (steps - step) / (steps - 20))
        optimizer.zero_grad()
        model.training_loss().backward()
        stepping -= time.process_time()
        optimizer.step()
        stepping += time.process_time()
    seconds = time.process_time() - start
    return model.validation_loss(), seconds, stepping


# Each row has its steps and its lr on the transformer, then on the CNN. Rates were chosen on seed 3.
ROWS: dict[str, tuple[Maker, tuple[int, float], tuple[int, float]]] = {
    "AdamW": (partial(torch.optim.AdamW, fused=True), (200, 0.005), (200, 0.03)),
    "AdamW, for longer": (partial(torch.optim.AdamW, fused=True), (320, 0.005), (450, 0.03)),
    "The defaults": (rt.optim.Shampoo, (200, 0.03), (200, 0.1)),
    "`precondition_frequency=1, statistics_beta=1`": (
        partial(rt.optim.Shampoo, precondition_frequency=1, statistics_beta=1.0),
        (200, 0.03),
        (200, 0.1),
    ),
    '`graft="adam", precondition_vectors=False`': (
        partial(rt.optim.Shampoo, graft="adam", precondition_vectors=False),
        (200, 0.005),
        (200, 0.03),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    columns = [f"{name}: steps, `lr` | Loss | Seconds (in `step`)" for name in ("Transformer", "CNN")]
    print(f"{machine()}\n\n| Optimizer | {' | '.join(columns)} |\n{'|---' * 7}|")
    for name, (make, *settings) in ROWS.items():
        cells = []
        for network, (steps, lr) in zip((Transformer, CNN), settings, strict=True):
            loss, seconds, stepping = train(network, make, lr, steps, seed)
            cells += [f"{steps}, {lr}", f"{loss:.3f}", f"{seconds:.1f} ({stepping:.1f})"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
