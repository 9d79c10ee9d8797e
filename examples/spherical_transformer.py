"""Train a small transformer with its hidden weights on spheres, beside the unconstrained model.

The text is the source of Python's standard library. Under torch's AdamW each row keeps unit length.
Under Muon each matrix keeps the norm that it started with.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import riemtorch as rt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train briefly")
parser.add_argument("--out", default="spherical_transformer.png", help="where to save the plot")
args = parser.parse_args()
STEPS, WIDTH, CONTEXT, BATCH = 30 if args.quick else 400, 32, 32, 16

files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
windows = text.clamp_max(127).long().unfold(0, CONTEXT + 1, CONTEXT + 1)
training, held_out = windows.tensor_split([len(windows) * 9 // 10])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(128, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each next character, in nats."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.characters(windows[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


def train(name: str, manifold: rt.Manifold | None, muon: bool) -> list[float]:
    torch.manual_seed(0)
    model = Transformer()
    if manifold is not None:
        for pattern in ("blocks.*.linear?.weight", "blocks.*_proj?weight"):
            rt.constrain(model, pattern, manifold)
    hidden = [param for param in model.blocks.parameters() if param.ndim == 2]
    others = [param for param in model.parameters() if param not in set(hidden)]
    optimizer: torch.optim.Optimizer
    if muon:
        groups = [{"params": hidden, "lr": 0.02}, {"params": others, "lr": 0.01, "use_muon": False}]
        optimizer = rt.optim.Muon(groups, weight_decay=0.0, ns_bfloat16=False)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)  # it keeps the constraints by itself
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / STEPS)))

    def norms() -> Tensor:
        return torch.cat([param.detach().norm(dim=None if muon else 1).flatten() for param in hidden])

    losses, start = [], norms()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(training[torch.randint(len(training), (BATCH,))])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        print(f"{name}, held-out loss: {model(held_out[:: len(held_out) // 256]):.3f}")
    print(f"{name}, largest relative change of a norm: {(norms() / start - 1).abs().max():.1e}")
    return losses


figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
for name, manifold, muon in (
    ("AdamW, unconstrained", None, False),
    ("AdamW, rows on spheres", rt.Sphere(), False),
    ("Muon, unconstrained", None, True),
    ("Muon, fixed norms", rt.FixedNorm(ndim=2), True),
):
    means = torch.tensor(train(name, manifold, muon)).view(10, -1).mean(1)
    axes.plot(torch.arange(1, 11) * STEPS // 10, means, label=name)
axes.set(xlabel="step", ylabel="training loss (nats)", title="A character-level transformer")
axes.legend()
figure.savefig(args.out)
