import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers

import riemtorch as rt
from tests.support.catalogue import assert_close, each
from tests.support.small_network import ALL_OPTIMIZERS, assert_on_manifolds, optimizer_for

LIMIT, STEPS, RATE = 0.5, 6, 0.03
TEXT = torch.randint(16, (2 * STEPS, 6), generator=torch.Generator().manual_seed(0))
every_optimizer = each("make", ALL_OPTIMIZERS)
with_the_default = each("make", ALL_OPTIMIZERS | {"default-adamw": None})


def constrained(model):
    rt.constrain(model.get_input_embeddings(), "weight", rt.Sphere())
    rt.constrain(model.model.layers[0].mlp.up_proj, "weight", rt.Stiefel())
    rt.constrain(model.model.layers[0].mlp.gate_proj, "weight", rt.Lorentz(learnable=True))
    return model


def plain_model(seed=0, tied=True):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=4,
        intermediate_size=6,
        num_hidden_layers=1,
        num_attention_heads=1,
        tie_word_embeddings=tied,
    )
    return transformers.LlamaForCausalLM(config)


def language_model(seed=0):
    return constrained(plain_model(seed))


def fit(make, model, folder, resume=None, callback=True, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        learning_rate=RATE,  # of the default AdamW
        save_steps=STEPS // 2,
        per_device_train_batch_size=2,
        report_to="none",
        disable_tqdm=True,
        **{"max_grad_norm": LIMIT} | options,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TEXT],
        optimizers=(make and optimizer_for(make, model), None),
        callbacks=[rt.TrainerCallback()] * callback,
    )
    trainer.train(resume_from_checkpoint=resume)
    assert_on_manifolds(model)
    return list(model.parameters())


@every_optimizer
def test_training_equals_a_plain_loop(make, tmp_path):
    model, seen = language_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
    trained, plain = fit(make, model, tmp_path), language_model()
    optimizer = optimizer_for(make, plain)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    assert len(seen) == STEPS
    for inputs in seen:
        optimizer.zero_grad()
        plain(**inputs).loss.backward()
        rt.optim.clip_grad_norm_(plain.parameters(), LIMIT)
        optimizer.step()
        schedule.step()
    assert_close(trained, list(plain.parameters()), 0)


@pytest.mark.parametrize("callback", [False, True], ids=["euclidean", "riemannian"])
def test_the_default_adamw_equals_a_plain_loop_with_either_clipping(callback, tmp_path):
    model, seen = language_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
    trained, plain = fit(None, model, tmp_path, callback=callback, max_grad_norm=0.01), language_model()
    optimizer = torch.optim.AdamW(plain.parameters(), RATE, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    clip = rt.optim.clip_grad_norm_ if callback else torch.nn.utils.clip_grad_norm_
    for inputs in seen:
        optimizer.zero_grad()
        plain(**inputs).loss.backward()
        assert clip(plain.parameters(), 0.01) > 0.01
        optimizer.step()
        schedule.step()
    assert_close(trained, list(plain.parameters()), 0)


@with_the_default
@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bf16-mixed"])
def test_a_resumed_run_equals_an_uninterrupted_one(make, bf16, tmp_path):
    options = {"bf16": bf16, "gradient_accumulation_steps": 2}
    expected = fit(make, language_model(), tmp_path / "whole", **options)
    checkpoint = str(tmp_path / "whole" / f"checkpoint-{STEPS // 2}")
    assert_close(fit(make, language_model(seed=1), tmp_path / "resumed", checkpoint, **options), expected, 0)


@each("make", {"adam": ALL_OPTIMIZERS["adam"], "default-adamw": None})
def test_a_checkpoint_carries_its_constraints(make, tmp_path):
    expected = fit(make, model := language_model(), tmp_path / "whole")
    checkpoint = str(tmp_path / "whole" / f"checkpoint-{STEPS // 2}")
    loaded = rt.load_constraints(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), checkpoint)
    saved = safetensors.torch.load_file(f"{checkpoint}/model.safetensors")
    assert_close({name: loaded.state_dict()[name] for name in saved}, saved, 0)
    assert_close(fit(make, loaded, tmp_path / "resumed", checkpoint), expected, 0)
    assert rt.constraints(loaded) == rt.constraints(model)
    assert torch.load(f"{checkpoint}/training_args.bin", weights_only=False).max_grad_norm == LIMIT


@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_saved_model_is_restored_in_any_precision(saved, loaded, tmp_path):
    model = language_model().to(saved)
    model.save_pretrained(tmp_path)
    rt.save_constraints(model, tmp_path)
    other = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=loaded)
    assert_on_manifolds(rt.load_constraints(other, tmp_path))
    assert rt.constraints(other) == rt.constraints(model)
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert_close(other.float().state_dict(), model.float().state_dict(), 0 if saved == loaded else 1e-2)


def test_sparse_gradients_are_refused_before_training(tmp_path):
    tied, model = language_model(), constrained(plain_model(tied=False))
    tied.get_input_embeddings().sparse = model.get_input_embeddings().sparse = True
    fit(None, tied, tmp_path)  # the output layer makes its gradient dense
    with pytest.raises(ValueError, match=r"embed_tokens has sparse gradients.*sparse=False"):
        fit(ALL_OPTIMIZERS["adam"], model, tmp_path)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(NotImplementedError, match="Sparse"):
        fit(ALL_OPTIMIZERS["adam"], model, tmp_path, callback=False, max_grad_norm=0)
    assert_close(model.state_dict(), before, 0)


def with_lora(*adapters):
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj", "embed_tokens"], init_lora_weights=False
    )
    model = peft.get_peft_model(plain_model(tied=False), config, adapters[0])
    for name in adapters[1:]:
        model.add_adapter(name, config)
    return model


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys.*_manifold")  # the learned curvature
@pytest.mark.parametrize("name", ["default", "second"])
def test_each_adapter_keeps_its_constraints_under_any_name(name, tmp_path):
    model = with_lora("default", "second")
    rt.constrain(model, "*.lora_A.default.weight", rt.Stiefel())
    rt.constrain(model, "*.lora_A.second.weight", rt.Sphere())
    rt.constrain(model, "*.lora_embedding_B.*", rt.Sphere())
    rt.constrain(model, f"*.lora_embedding_A.{name}", rt.Lorentz(2.0, learnable=True))
    rt.constrain(model, "*.up_proj.weight", rt.Stiefel())  # frozen, so peft does not save it
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    rt.save_constraints(torch.compile(model, backend="eager"), tmp_path)
    model.set_adapter(name)

    folder = str(tmp_path / name.removeprefix("default"))
    with pytest.raises(ValueError, match="belongs to a peft adapter"):
        rt.load_constraints(plain_model(tied=False), folder)
    renamed = peft.PeftModel.from_pretrained(plain_model(tied=False), folder, adapter_name="renamed")
    built_in = plain_model(tied=False)
    built_in.load_adapter(folder, adapter_name="renamed")
    for other in (renamed, built_in):
        assert_on_manifolds(rt.load_constraints(other, folder))
        assert torch.equal(other(TEXT).logits, model(TEXT).logits)
        table = other.get_input_embeddings().lora_embedding_A
        assert table["renamed"].manifold is table.renamed_manifold
        assert table.renamed_manifold.k.item() == pytest.approx(2.0)
        assert sum(rt.manifold_of(param) is not None for param in other.parameters()) == 5

    renamed.load_adapter(folder, "inactive")
    with pytest.raises(ValueError, match="no adapter 'third'"):
        rt.load_constraints(renamed, folder, adapter_name="third")
    rt.load_constraints(renamed, folder, adapter_name="inactive")
    assert sum(rt.manifold_of(param) is not None for param in renamed.parameters()) == 9
