"""Patched models train like unpatched ones, and pretrained ones write the same text."""

import copy

import pytest
import torch

import fusewise
from support.model_checks import FusedCalls, assert_close
from support.tiny_models import FAMILIES, slices_before_the_head, tiny, token_ids

transformers = pytest.importorskip("transformers")


def losses_of_50_steps(model, device):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    losses = []
    for step in range(50):
        ids = token_ids(device, seed=step % 2)
        loss = model.train()(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_trains_alike(patched, original, device, **other_calls):
    found, expected = losses_of_50_steps(patched, device), losses_of_50_steps(original, device)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    with FusedCalls() as calls:
        patched(input_ids=token_ids(device))
    assert calls == FAMILIES["llama"][2] | other_calls


def test_training(device):
    original = tiny("llama", device)
    patched = copy.deepcopy(original)
    fusewise.patch(patched)
    assert_trains_alike(patched, original, device)


@pytest.mark.parametrize("patch_first", [False, True])
def test_training_with_lora(device, patch_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["model.norm"])
        return peft.get_peft_model(model, config)

    patched = tiny("llama", device)
    if patch_first:
        fusewise.patch(patched)
    patched = with_lora(patched)
    if not patch_first:
        fusewise.patch(patched)
    # The last norm is wrapped, and so cannot join the add before it.
    original = with_lora(tiny("llama", device))
    assert_trains_alike(patched, original, device, add_rms_norm=3, rms_norm=2)
    assert patched.get_base_model().model.layers[0].mlp.down_proj.lora_B.default.weight.any()


def pretrained(name, auto="AutoModelForCausalLM"):
    import huggingface_hub

    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        try:
            # from_pretrained would retry for a long time.
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(name, "config.json"), timeout=5
            )
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    model = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "replaced"),
    [("distilbert/distilgpt2", 45), ("HuggingFaceTB/SmolLM2-135M-Instruct", 183)],
)
def test_a_pretrained_model_writes_the_same_text(name, replaced):
    def text():
        ids = model.generate(**prompt, max_new_tokens=24, min_new_tokens=24, do_sample=False)
        return tokenizer.decode(ids[0])

    model, tokenizer = pretrained(name)
    prompt = tokenizer("The three largest cities of Europe are", return_tensors="pt")
    expected = text()
    report = fusewise.patch(model)
    assert (len(report.replaced), report.left) == (replaced + slices_before_the_head(), {})
    assert text() == expected


@pytest.mark.network
@torch.no_grad()
def test_a_pretrained_model_gives_the_same_embeddings():
    model, tokenizer = pretrained("sentence-transformers/all-MiniLM-L6-v2", "AutoModel")
    texts = tokenizer(["The ferry leaves at six.", "Snow"], padding=True, return_tensors="pt")
    expected = model(**texts).last_hidden_state
    fusewise.patch(model)
    with FusedCalls() as calls:
        assert_close(model(**texts).last_hidden_state, expected)
    assert (calls["add_layer_norm"], calls["bias_act"]) == (12, 6)
