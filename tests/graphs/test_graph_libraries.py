"""Graphs under transformers, PEFT, sentence-transformers and diffusers, with no other change."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from twins import CALLS, Twins, gradients

import fusewise
from support.model_checks import assert_close
from support.tiny_models import LENGTH, VOCABULARY, tiny, token_ids

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def batch(model, padded=False):
    ids = token_ids(next(model.parameters()).device, torch.initial_seed())
    mask = torch.ones_like(ids)
    mask[0, LENGTH - 3 * padded :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def train(model, _, **options):
    model.zero_grad()
    output = model(**batch(model) | options)
    output.loss.backward()
    return output.loss, output.logits, gradients(model)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "mistral", "gpt2", "bert", "t5"])
def test_a_whole_model_is_one_recording(device, family):
    twins = Twins(tiny(family).train(), device)
    twins.repeat(train)
    assert twins.repeat(train) == CALLS
    assert list(twins.report.recorded) == [""]


def test_without_logits_or_a_mask(device):
    twins = Twins(tiny("llama").train(), device, keep_logits=False)
    assert twins.repeat(lambda m, x: train(m, x, attention_mask=None, use_cache=False)) > 0
    assert list(twins.report.recorded) == [""]


def test_a_replay_follows_loss_only(device):
    @torch.no_grad()
    def step(model, _):
        output = model(**batch(model), use_cache=False)
        return output.loss, output.logits

    twins = Twins(tiny("llama"), device, keep_logits=False)
    for _ in range(2):
        assert twins.repeat(step) > 0
        assert step(twins.graphed, None)[1] is not None
        with fusewise.loss_only():
            assert twins.repeat(step) > 0
            assert step(twins.graphed, None)[1] is None


def test_experts(device):
    twins = Twins(tiny("qwen3-moe").train().to(torch.bfloat16), device)
    twins.repeat(train, precision=torch.bfloat16)
    assert twins.report.recorded or "the host reads" in twins.reasons()


def test_batches_with_and_without_padding_run_their_own_attention(device):
    @torch.no_grad()
    def step(model, _):
        return model(**batch(model, padded=torch.initial_seed() % 3 == 0)).logits

    twins = Twins(tiny("bert"), device)
    twins.repeat(step, 3 * CALLS)
    assert len(twins.report.recorded[""]) == 2
    assert twins.repeat(step) == CALLS


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_cache_that_a_replay_returns_can_be_used(device, family):
    @torch.no_grad()
    def step(model, _):
        ids = batch(model)["input_ids"]
        return model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits

    twins = Twins(tiny(family), device)
    twins.repeat(step)
    assert twins.report.recorded[""]
    assert "an argument holds a DynamicCache" in twins.reasons()


def test_hidden_states(device):
    def step_with(wanted):
        return torch.no_grad()(
            lambda m, _: tree_leaves(m(**batch(m), use_cache=False, output_hidden_states=wanted))
        )

    twins = Twins(tiny("llama"), device)
    for wanted in (True, False):
        twins.repeat(step_with(wanted))
        assert twins.repeat(step_with(wanted)) == CALLS


def with_lora(model, **options):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing(device, lora):
    dropout = 0.2 * (device == "cuda")  # The simulation cannot rewind its generator.
    model = tiny("llama", attention_dropout=dropout)
    twins = Twins((with_lora(model, lora_dropout=dropout) if lora else model).train(), device)
    twins.both(lambda model: model.gradient_checkpointing_enable())
    twins.repeat(train)
    assert twins.repeat(train) == CALLS
    assert list(twins.report.recorded) == [""]


def test_adapters_that_are_switched(device):
    def add(model):
        model.add_adapter(
            "other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        )

    @torch.no_grad()
    def without(model, _):
        with model.disable_adapter():
            return model(**batch(model)).logits

    twins = Twins(with_lora(tiny("llama")).eval(), device)
    for change in (
        add,
        lambda model: model.set_adapter("other"),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.set_adapter("default"),
    ):
        twins.both(change)
        assert twins.repeat(torch.no_grad()(lambda m, _: m(**batch(m)).logits)) > 0
    assert twins.repeat(lambda model, x: (without(model, x), train(model, x))) > CALLS


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(device, bf16, tmp_path):
    rows = torch.randint(3, VOCABULARY, (48, LENGTH), generator=torch.Generator().manual_seed(0))
    examples = [{"input_ids": row, "labels": row} for row in rows.tolist()]
    options = {"max_steps": 6, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "sgd"}
    options |= {"use_cpu": device == "cpu", "bf16": bf16, "gradient_checkpointing": True}

    def fit(model):
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, **options)
        trained = [p for p in model.parameters() if p.requires_grad]
        before = torch.nn.utils.parameters_to_vector(trained)
        transformers.Trainer(model, arguments, train_dataset=examples).train()
        return torch.nn.utils.parameters_to_vector(trained) - before

    twins = Twins(with_lora(tiny("llama")), device)
    # Under the simulation's mode, LoRA adds its products in another order.
    twins.check(fit, torch.bfloat16 if bf16 and device == "cpu" else None)
    assert twins.report.replays >= 9
    assert list(twins.report.recorded) == [""]


def test_sentence_transformers(device, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    tiny("bert").bert.save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device=device)
    texts = ["a b c", "c", "b a"] * 2 * CALLS
    expected = model.encode(texts, batch_size=2, convert_to_tensor=True)
    report = fusewise.patch(model, graphs=True).graphs
    assert_close(model.encode(texts, batch_size=2, convert_to_tensor=True), expected)
    assert report.replays >= 9


def test_a_pipeline_of_diffusers(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 4, "attention_head_dim": 4}
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        8, up_block_types=("AttnUpBlock2D", "UpBlock2D"), **sizes, **blocks
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(device)
    pipeline.set_progress_bar_config(disable=True)

    def image():
        generator = torch.Generator().manual_seed(0)
        images = pipeline(generator=generator, num_inference_steps=12, output_type="np").images
        return torch.from_numpy(images)

    fusewise.patch(pipeline)
    expected = image()
    report = fusewise.patch(pipeline, graphs=True).graphs
    assert_close(image(), expected)
    assert report.replays >= 6
