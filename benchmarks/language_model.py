"""A small character-level transformer on the sources of Python's standard library."""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 64, 2, 4, 64, 16


@functools.cache
def corpus() -> tuple[Tensor, Tensor]:
    """Training and validation text as 7-bit characters. Every tenth top-level module is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    parts = [
        b"".join(path.read_bytes() for i, path in enumerate(files) if (i % 10 == 0) == held)
        for held in (False, True)
    ]
    training, validation = (
        torch.frombuffer(bytearray(part), dtype=torch.uint8).clamp_max(127).long() for part in parts
    )
    return training, validation


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for table in (self.characters, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each window's next characters, in nats."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.characters(windows[:, :-1]) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())

    def training_loss(self) -> Tensor:
        text = corpus()[0]
        return self(text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (BATCH,))])

    @torch.no_grad()
    def validation_loss(self) -> float:
        text = corpus()[1]
        return self(text.unfold(0, CONTEXT + 1, len(text) // 256)).item()
