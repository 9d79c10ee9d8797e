import copy
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

import riemtorch as rt
from tests.support.catalogue import assert_close, each
from tests.support.small_network import ALL_OPTIMIZERS, Network, assert_on_manifolds, batches, optimizer_for

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*available but not used"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists"),
]
LIMIT = 0.5
every_optimizer = each("make", ALL_OPTIMIZERS | {"torch-adamw": partial(torch.optim.AdamW, lr=0.03)})


class Task(lightning.LightningModule):
    def __init__(self, make, sparse=False):
        super().__init__()
        self.network, self.make = Network(sparse), make

    def training_step(self, batch):
        return self.network(batch)

    def configure_optimizers(self):
        optimizer = optimizer_for(self.make, self.network)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        rt.optim.clip_grad_norm_(self.parameters(), gradient_clip_val)


def fit(task, tokens, folder, resume=None, callbacks=(), **options):
    """Two epochs, with a checkpoint after each."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        gradient_clip_val=LIMIT,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1), *callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    data = torch.utils.data.DataLoader(tokens, batch_size=None)
    trainer.fit(task, data, ckpt_path=resume, weights_only=True)
    assert_on_manifolds(task)
    return list(task.parameters())


@every_optimizer
def test_training_equals_a_plain_loop(make, tmp_path):
    task, tokens = Task(make), batches(6)
    network = copy.deepcopy(task.network)
    optimizer = optimizer_for(make, network)
    for _ in range(2):
        for pair in tokens.split(2):
            optimizer.zero_grad()
            for batch in pair:
                (network(batch) / 2).backward()
            rt.optim.clip_grad_norm_(network.parameters(), LIMIT)
            optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    assert_close(fit(task, tokens, tmp_path, accumulate_grad_batches=2), list(network.parameters()), 0)


@every_optimizer
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_resumed_run_equals_an_uninterrupted_one(make, precision, tmp_path):
    tokens = batches(6)
    expected = fit(Task(make), tokens, tmp_path, precision=precision)
    assert_close(
        fit(Task(make), tokens, tmp_path, tmp_path / "epoch=0.ckpt", precision=precision), expected, 0
    )


@pytest.mark.parametrize("name", ["adam", "kfac"])
def test_resuming_with_sparse_gradients_and_a_grad_scaler(name, tmp_path):
    tokens, results = batches(6), []
    for resume in (None, tmp_path / "epoch=0.ckpt"):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)  # the first steps overflow
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        results.append(fit(Task(ALL_OPTIMIZERS[name], sparse=True), tokens, tmp_path, resume, plugins=plugin))
        assert 2.0**10 < scaler.get_scale() < 2.0**20
    assert_close(*results, 0)


def test_weight_averaging_stays_on_the_manifolds(tmp_path):
    task, tokens = Task(ALL_OPTIMIZERS["adam"]), batches(6)
    last = fit(copy.deepcopy(task), tokens, tmp_path)
    callback = WeightAveraging(multi_avg_fn=rt.optim.get_ema_multi_avg_fn(task, 0.9))
    averaged = fit(task, tokens, tmp_path, callbacks=[callback])
    assert not any(map(torch.equal, averaged, last))
