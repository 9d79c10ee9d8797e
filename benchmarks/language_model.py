"""Small character-level models on the sources of Python's standard library."""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn

HEADS, CONTEXT = 4, 64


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


class LanguageModel(nn.Module):
    """`forward` gives the loss of predicting each window's next characters, in nats."""

    batch = 16

    def training_loss(self) -> Tensor:
        text = corpus()[0]
        return self(text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (self.batch,))])

    @torch.no_grad()
    def validation_loss(self) -> float:
        text = corpus()[1]
        return self(text.unfold(0, CONTEXT + 1, len(text) // 256)).item()


class Transformer(LanguageModel):
    def __init__(self, width: int = 64, layers: int = 2, batch: int = 16) -> None:
        super().__init__()
        self.batch = batch
        self.characters, self.positions = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        for table in (self.characters, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, windows: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.characters(windows[:, :-1]) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


class Recurrent(LanguageModel):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.gru = nn.Embedding(128, 64), nn.GRU(64, 128, batch_first=True)
        self.head = nn.Linear(128, 128)

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.gru(self.characters(windows[:, :-1]))[0]
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())
