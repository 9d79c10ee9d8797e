"""Label a graph's nodes from five examples a class, with a Lorentz graph network and a Euclidean one of equal size.

The nodes are handwritten digits, each linked to its nearest neighbors. Both networks try the same learning rates,
and the validation nodes choose the rate and the step at which each is scored.
"""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import riemtorch as rt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train briefly")
parser.add_argument("--out", default="lorentz_graph_network.png", help="where to save the plot")
args = parser.parse_args()
torch.manual_seed(0)
STEPS, RATES = (30, [0.03]) if args.quick else (200, [0.003, 0.01, 0.03, 0.1, 0.3])
NEIGHBOURS, WIDTH = 8, 16

digits = load_digits()
features, labels = torch.tensor(digits.data).float(), torch.tensor(digits.target)
features = nn.functional.normalize(features - features.mean(0))
nearest = (features @ features.T).topk(NEIGHBOURS).indices  # with the node itself
adjacency = torch.zeros(len(labels), len(labels)).scatter_(1, nearest, 1 / NEIGHBOURS).to_sparse()

order = torch.randperm(len(labels))
training = torch.cat([order[labels[order] == digit][:5] for digit in range(10)])
validation, test = order[~torch.isin(order, training)].tensor_split([300])


class LorentzNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        manifold = rt.Lorentz()
        # A point has one coordinate more than it has features, and that one's weights serve as the bias.
        self.first = nn.Sequential(
            rt.nn.ToManifold(manifold), rt.nn.LorentzLinear(64 + 1, WIDTH + 1, manifold, bias=False)
        )
        self.second = nn.Sequential(
            rt.nn.HyperbolicActivation(manifold),
            rt.nn.HyperbolicDropout(manifold, 0.2),
            rt.nn.LorentzLinear(WIDTH + 1, WIDTH + 1, manifold, bias=False),
        )
        self.aggregate, self.residual = rt.nn.GraphCentroid(manifold), rt.nn.HyperbolicResidual(manifold)
        self.head = nn.Sequential(rt.nn.FromManifold(manifold), nn.Linear(WIDTH, 10))

    def forward(self, features: Tensor) -> Tensor:
        x = self.aggregate(self.first(features), adjacency)
        return self.head(self.residual(x, self.aggregate(self.second(x), adjacency)))


class EuclideanNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(64, WIDTH)
        self.second = nn.Sequential(nn.ReLU(), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, features: Tensor) -> Tensor:
        x = adjacency @ self.first(features)
        return self.head((x + adjacency @ self.second(x)) / 2)


def train(network: type[nn.Module], lr: float) -> Tensor:
    """The validation and test accuracy after every fifth step."""
    torch.manual_seed(0)
    model, accuracies = network(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr)  # all the weights are plain
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(features)[training], labels[training]).backward()
        optimizer.step()
        if step % 5 == 0:
            with torch.no_grad():
                right = (model.eval()(features).argmax(1) == labels).float()
            accuracies.append([right[validation].mean(), right[test].mean()])
    return torch.tensor(accuracies)


figure = Figure(layout="constrained")
axes = figure.subplots()
for name, network in {"Lorentz": LorentzNetwork, "Euclidean": EuclideanNetwork}.items():
    runs = {lr: train(network, lr) for lr in RATES}
    lr, best = max(runs.items(), key=lambda run: run[1][:, 0].max().item())
    print(f"{name}, parameters: {sum(param.numel() for param in network().parameters())}")
    print(f"{name}, learning rate: {lr}")
    print(f"{name}, test accuracy: {best[best[:, 0].argmax(), 1]:.3f}")
    axes.plot(range(5, STEPS + 1, 5), best[:, 1], label=f"{name}, lr {lr}")
axes.set(xlabel="step", ylabel="test accuracy", title="Digits, from 50 labels and a graph of neighbors")
axes.legend()
figure.savefig(args.out)
