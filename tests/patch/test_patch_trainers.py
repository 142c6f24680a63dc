"""Patched models under transformers' Trainer, TRL's SFTTrainer and PEFT."""

import copy

import pytest
import torch
from patched_runs import assert_layers_fused, assert_same_gradients, batch, loss_op, patched, step
from test_patch_training import pretrained

import fusewise
from support.model_checks import FusedCalls, assert_close
from support.tiny_models import LENGTH, VOCABULARY, tiny, tokenizer

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

both_losses = pytest.mark.parametrize("keep_logits", [True, False])

ARGUMENTS = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    # Adam and clipping would hide a gradient of the wrong scale.
    "optim": "sgd",
    "max_grad_norm": 1e9,
    "learning_rate": 0.05,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


def examples():
    """They have different numbers of labels, so that a mean of means would be wrong."""
    rows = torch.randint(3, VOCABULARY, (12, LENGTH), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": [-100] * (i % 8) + row[i % 8 :]}
        for i, row in enumerate(rows.tolist())
    ]


def logged(trainer, *names):
    history = trainer.state.log_history
    return {name: torch.tensor([e[name] for e in history if name in e]) for name in names}


def assert_trained_alike(found, expected, *names):
    logs = logged(expected, "loss", "grad_norm", "eval_loss", *names)
    assert all(len(values) for values in logs.values())
    assert_close(logged(found, *logs), logs)
    assert_close(dict(found.model.named_parameters()), dict(expected.model.named_parameters()))


def test_evaluation_that_wants_only_the_loss(tmp_path):
    def evaluate(model):
        arguments = transformers.TrainingArguments(tmp_path, **ARGUMENTS, prediction_loss_only=True)
        with FusedCalls() as calls, fusewise.loss_only():
            return transformers.Trainer(model, arguments).evaluate(examples())["eval_loss"], calls

    found, calls = evaluate(patched(tiny("llama"), keep_logits=False))
    assert calls["_linear_cross_entropy"] and not calls["cross_entropy"]
    assert found == pytest.approx(evaluate(tiny("llama"))[0], rel=2e-5)


@both_losses
@pytest.mark.parametrize(
    ("family", "changes", "reentrant"),
    [
        ("llama", {}, False),
        ("llama", {}, True),
        ("gemma3", {"final_logit_softcapping": 0.7}, False),
        ("qwen3-moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, False),
    ],
)
def test_trainer(tmp_path, family, changes, reentrant, keep_logits):
    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, **ARGUMENTS, gradient_checkpointing_kwargs={"use_reentrant": reentrant}
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples())
        trainer.train()
        return trainer

    model = tiny(family, **changes)
    with FusedCalls() as calls:
        found = train(patched(model, keep_logits=keep_logits))
    expected = train(model)
    assert found.model_accepts_loss_kwargs == expected.model_accepts_loss_kwargs
    for trainer in (found, expected):
        trainer.evaluate(examples())
    assert_trained_alike(found, expected)

    def logits(trainer):
        output = trainer.predict(examples(), ignore_keys=["aux_loss", "router_logits"])
        return torch.from_numpy(output.predictions)

    assert_close(logits(found), logits(expected))
    assert_layers_fused(calls)
    assert calls[loss_op(keep_logits)], calls


@both_losses
def test_trainer_with_label_smoothing(tmp_path, keep_logits):
    """Trainer then withholds the labels and reads the logits."""

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, **ARGUMENTS, label_smoothing_factor=0.1
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples())
        trainer.train()
        trainer.evaluate(examples())
        return trainer

    assert_trained_alike(
        train(patched(tiny("llama"), keep_logits=keep_logits)), train(tiny("llama"))
    )


@both_losses
@pytest.mark.parametrize(
    ("family", "patch_first"), [("llama", True), ("llama", False), ("qwen3-moe", True)]
)
def test_sft_trainer(tmp_path, family, patch_first, keep_logits):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [example["input_ids"][i % 5 :] for i, example in enumerate(examples())]
    data = datasets.Dataset.from_dict({"input_ids": rows})

    def trainer_of(model):
        arguments = trl.SFTConfig(str(tmp_path), **ARGUMENTS)
        return trl.SFTTrainer(
            model, arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer()
        )

    model = tiny(family)
    expected = trainer_of(copy.deepcopy(model))
    if patch_first:
        fusewise.patch(model, keep_logits=keep_logits)
    found = trainer_of(model)
    if not patch_first:
        # By now TRL has put a forward of its own on the model.
        fusewise.patch(model, keep_logits=keep_logits)

    expected.train()
    with FusedCalls() as calls:
        found.train()
    for trainer in (found, expected):
        trainer.evaluate()
    assert_trained_alike(found, expected, "entropy", "mean_token_accuracy")
    assert_layers_fused(calls)


ADAPTERS = {
    "attention": {"target_modules": ["q_proj", "v_proj"]},
    "all linear": {"target_modules": "all-linear", "lora_dropout": 0.2},
    "saved norms": {
        "target_modules": ["up_proj"],
        "modules_to_save": ["input_layernorm", "post_attention_layernorm", "q_norm", "model.norm"],
    },
    "saved head": {"target_modules": "all-linear", "modules_to_save": ["lm_head", "embed_tokens"]},
    "adapted head": {"target_modules": ["down_proj", "lm_head"]},
}


@both_losses
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_lora(device, family, adapter, patch_first, keep_logits):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **ADAPTERS[adapter])
        model = peft.get_peft_model(model, config)
        # As after training: B is not 0, and a saved module differs from its original.
        torch.manual_seed(0)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = 0.2 * torch.randn_like(parameter)
        return model

    original, model = with_lora(tiny(family, device)), tiny(family, device)
    if patch_first:
        fusewise.patch(model, keep_logits=keep_logits)
    model = with_lora(model)
    if not patch_first:
        fusewise.patch(model, keep_logits=keep_logits)

    expected, expected_gradients = step(original, batch(device))
    found, found_gradients = step(model, batch(device))
    assert_close(found.loss, expected.loss)
    assert_same_gradients(found_gradients, expected_gradients)
    with model.disable_adapter(), original.disable_adapter():
        assert_close(model(**batch(device)).loss, original(**batch(device)).loss)

    with FusedCalls() as calls:
        model(**batch(device))
    assert_layers_fused(calls)
    has_logits = keep_logits or "head" in adapter
    assert_close(found.logits, expected.logits if has_logits else None)
    assert calls[loss_op(has_logits)], calls


@pytest.mark.network
def test_a_pretrained_model_has_the_same_fine_tuning_curve():
    original, words = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = words("The ferry to the island leaves at six, unless it snows.", return_tensors="pt")

    def curve(model):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)
        losses = []
        for _ in range(4):
            loss = model(**ids, labels=ids.input_ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    found = [curve(patched(original, keep_logits=keep)) for keep in (True, False)]
    expected = curve(original)
    assert expected[-1] < 0.9 * expected[0]
    assert_close(found, [expected, expected])
