"""Fine-tune distilgpt2 on Python's manual with LoRA, whose factor A keeps orthonormal rows.

The Trainer and its default AdamW are unchanged: one call of `rt.constrain` is the whole difference.
It needs `pip install '.[examples,trainers]'`, and downloads the model (350 MB).
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

import riemtorch as rt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train briefly")
parser.add_argument("--out", default="stiefel_lora.png", help="where to save the plot")
parser.add_argument("--lr", type=float, default=2e-3, help="the learning rate of both runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
MODEL, LENGTH = "distilbert/distilgpt2", 32
STEPS, HELD_OUT = (40, 48) if args.quick else (200, 128)

# The manual repeats some passages under several topics, so each paragraph is taken once.
paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)("\n".join(paragraphs), verbose=False).input_ids)
rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
examples = [{"input_ids": row, "labels": row} for row in rows]


def with_lora() -> PeftModel:
    set_seed(args.seed)
    config = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config)


def trainer_for(model: PeftModel, folder: Path) -> Trainer:
    arguments = TrainingArguments(
        folder,
        learning_rate=args.lr,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        logging_steps=STEPS // 10,
        save_steps=STEPS * 3 // 4,
        seed=args.seed,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=examples[HELD_OUT:], eval_dataset=examples[:HELD_OUT])
    trainer.remove_callback(PrinterCallback)
    return trainer


with tempfile.TemporaryDirectory() as scratch:
    plain = trainer_for(with_lora(), Path(scratch, "plain"))
    print(f"validation loss, before: {plain.evaluate()['eval_loss']:.4f}")
    plain.train()
    print(f"validation loss, unconstrained: {plain.evaluate()['eval_loss']:.4f}")

    model = rt.constrain(with_lora(), "*.lora_A.*.weight", rt.Stiefel())
    factors = [param for param in model.parameters() if rt.manifold_of(param) is not None]
    start = torch.stack(factors).detach()
    stiefel = trainer_for(model, Path(scratch, "stiefel"))
    stiefel.train()
    print(f"validation loss, A on Stiefel: {stiefel.evaluate()['eval_loss']:.4f}")

    # Load the checkpoint into a new model, and take the last quarter of the steps again.
    checkpoint = str(Path(scratch, "stiefel", f"checkpoint-{STEPS * 3 // 4}"))
    rt.save_constraints(model, checkpoint)
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL), checkpoint, is_trainable=True
    )
    rt.load_constraints(loaded, checkpoint)
    trainer_for(loaded, Path(scratch, "resumed")).train(resume_from_checkpoint=checkpoint)

end = torch.stack(factors).detach()
gap = max(
    (ours - theirs).abs().max() for ours, theirs in zip(model.parameters(), loaded.parameters(), strict=True)
)
print(f"A's error from orthonormal: {(end @ end.mT - torch.eye(8, device=end.device)).abs().max():.1e}")
print(f"A's relative change: {(end - start).norm() / start.norm():.2f}")
print(f"largest difference after resuming: {gap:.1e}")

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
for label, trainer in (("unconstrained", plain), ("A on Stiefel", stiefel)):
    history = [entry for entry in trainer.state.log_history if "loss" in entry]
    axes.plot([entry["step"] for entry in history], [entry["loss"] for entry in history], label=label)
axes.set(xlabel="step", ylabel="training loss", title="LoRA on distilgpt2, under the Trainer's AdamW")
axes.legend()
figure.savefig(args.out)
