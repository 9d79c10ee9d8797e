"""Train a constrained network under DDP, with Shampoo's state divided among the processes.

Launch it with `torchrun --standalone --nproc-per-node 2`. Under plain `python` it trains in one
process on the same batches, and only rounding sets the two runs apart.
"""

import argparse
import gc
import os

import torch
import torch.distributed.nn  # if DDP imported it later, it would keep the process group alive for good
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import distributed as dist
from torch import nn

import riemtorch as rt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train briefly")
parser.add_argument("--out", default="distributed_training.png", help="where to save the plot")
args = parser.parse_args()
STEPS, BATCH = 40 if args.quick else 400, 240

launched = "RANK" in os.environ  # torchrun sets these
rank, size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
if BATCH % size:
    parser.error(f"{size} processes cannot share a batch of {BATCH} equally")
device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.getenv("LOCAL_WORLD_SIZE", "1")):  # NCCL needs a GPU for each process
    device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
if launched:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)  # the same on every process, so all draw the same split and batches
digits = load_digits()
pixels, labels = torch.tensor(digits.data / 16).float().to(device), torch.tensor(digits.target).to(device)
held_out, training = torch.randperm(len(pixels)).tensor_split([450])

# Constrain first, then wrap, then make the optimizer.
hidden = [rt.constrain(nn.Linear(64, 64), "weight", rt.Stiefel()) for _ in range(2)]
network = nn.Sequential(hidden[0], nn.GELU(), hidden[1], nn.GELU(), nn.Linear(64, 10)).to(device)
model = nn.parallel.DistributedDataParallel(network) if launched else network
# With a smaller matrix_eps, rounding grows until runs on different numbers of processes differ by percents.
optimizer = rt.optim.Shampoo(
    model.parameters(),
    lr=0.2,
    statistics_beta=1.0,
    precondition_frequency=1,
    matrix_eps=1e-6,
    distributed=launched,
)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

losses = torch.zeros(STEPS, device=device)
for step in range(STEPS):
    share = training[torch.randperm(len(training))[:BATCH]].chunk(size)[rank]
    loss = nn.functional.cross_entropy(model(pixels[share]), labels[share])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    losses[step] = loss.detach() / size

weights = nn.utils.parameters_to_vector(network.parameters()).detach()
replicas = [weights.clone() for _ in range(size)]
if launched:
    dist.all_reduce(losses)
    dist.all_gather(replicas, weights)
    # Free the wrapper first, so that gloo's threads stop here. Left running, they can abort Python's shutdown.
    del model
    gc.collect()
    dist.destroy_process_group()

if rank == 0:
    accuracy = (network(pixels[held_out]).argmax(1) == labels[held_out]).float().mean()
    print(f"processes: {size}")
    print(f"last loss: {losses[-1]:.5f}")
    print(f"held-out accuracy: {accuracy:.3f}")
    print(f"largest difference between replicas: {(torch.stack(replicas) - weights).abs().max():g}")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.semilogy(losses.cpu())
    axes.set(xlabel="step", ylabel="cross-entropy of the whole batch", title=f"Digits, world size {size}")
    figure.savefig(args.out)
