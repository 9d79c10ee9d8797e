"""A small convolutional network on scikit-learn's digits, which are distorted so that it cannot learn them by heart."""

import functools

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

SIZE, BATCH = 16, 64


@functools.cache
def digits() -> tuple[Tensor, Tensor]:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return images.float().view(-1, 1, 8, 8) / 16, labels


def distorted(rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Each image under a random affine map, with noise."""
    maps = torch.eye(2, 3) * 1.3 + 0.25 * torch.randn(len(rows), 2, 3, generator=generator)
    grid = nn.functional.affine_grid(maps, [len(rows), 1, SIZE, SIZE], align_corners=False)
    images = nn.functional.grid_sample(digits()[0][rows], grid, align_corners=False)
    return images + 0.1 * torch.randn(images.shape, generator=generator)


class Convolutional(nn.Sequential):
    """Every fifth image is held out."""

    def __init__(self) -> None:
        stages = [
            layer
            for inputs, outputs in ((1, 16), (16, 32), (32, 64))
            for layer in (nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        ]
        super().__init__(*stages, nn.Flatten(), nn.Linear(64 * (SIZE // 8) ** 2, 10))

    def training_loss(self) -> Tensor:
        rows = 5 * torch.randint(len(digits()[1]) // 5, (BATCH,)) + torch.randint(1, 5, (BATCH,))
        return nn.functional.cross_entropy(self(distorted(rows)), digits()[1][rows])

    @torch.no_grad()
    def validation_loss(self) -> float:
        rows = torch.arange(0, len(digits()[1]), 5).repeat(10)
        images = distorted(rows, torch.Generator().manual_seed(0))
        return nn.functional.cross_entropy(self(images), digits()[1][rows]).item()
