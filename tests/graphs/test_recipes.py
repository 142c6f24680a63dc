"""Each recipe of the manual gives what it gives without `patch`, and fuses or replays."""

import os
import random
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import fusewise
from fusewise._compare.profiles import fused_ops
from support.model_checks import assert_close
from support.ranks import on_two_ranks
from support.tiny_models import VOCABULARY, tiny, token_ids, tokenizer

transformers = pytest.importorskip("transformers")

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## (.*?)\n\n```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
OF_A_DECODER = {"gated_act", "rope"}


def texts(count=24, seed=0):
    dice = random.Random(seed)
    words = [f"w{i}" for i in range(30, VOCABULARY)]  # None begins with a special one.
    return [" ".join(dice.choices(words, k=6)) + " " for _ in range(count)]


def dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def lora():
    return pytest.importorskip("peft").LoraConfig(target_modules="all-linear")


class Kitchen:
    def __init__(self, device, folder):
        self.device, self.folder = device, folder

    def save(self, *parts):
        for part in parts:
            part.save_pretrained(self.folder / "checkpoint")

    def training(self, **changes):
        """Adam and clipping would hide a gradient of the wrong scale."""
        options = {"optim": "sgd", "max_grad_norm": 1e9, "learning_rate": 0.1, "max_steps": 8}
        options |= {"output_dir": str(self.folder), "save_strategy": "no", "report_to": []}
        options |= {"use_cpu": self.device == "cpu", "bf16": False, "disable_tqdm": True}
        return options | {"per_device_train_batch_size": 4} | changes

    def cook(self, title, given, outcome):
        """Returns the fused ops that ran, and what the patched run leaves."""
        source = RECIPES[title]
        for library in re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE):
            pytest.importorskip(library)

        def run(names):
            names |= {"checkpoint": str(self.folder / "checkpoint"), "device": self.device}
            transformers.set_seed(0)
            names |= given()
            exec(source, names)

        plain, patched = {}, {}
        with pytest.MonkeyPatch.context() as change:
            change.setattr(fusewise, "patch", lambda *_, **__: fusewise.PatchReport())
            run(plain)
        ops = fused_ops(lambda: run(patched))
        assert_close(outcome(patched), outcome(plain))
        return set(ops), patched

    def train(self, title, given):
        self.save(tiny("llama"), tokenizer())
        ops, self._names = self.cook(title, given, trained)  # A report does not keep its model.
        assert ops >= OF_A_DECODER
        return ops, fusewise.graph_report(self._names["model"])


def trained(names):
    return torch.cat([p.detach().flatten() for p in names["model"].parameters() if p.requires_grad])


@pytest.fixture
def kitchen(device, tmp_path):
    return Kitchen(device, tmp_path)


def test_every_recipe_is_found():
    assert len(RECIPES) == PAGE.count("\n## ") == PAGE.count("```python") == 10


def test_trainer(kitchen):
    rows = [tokenizer()(text) for text in texts()]
    ops, graphs = kitchen.train("Trainer", lambda: {"dataset": rows, "options": kitchen.training()})
    assert "_linear_cross_entropy" in ops and graphs.replays >= 3


def test_sft(kitchen):
    def given():
        return {"dataset": dataset(text=texts()), "options": kitchen.training()}

    ops, graphs = kitchen.train("SFT with LoRA", given)
    assert "add_rms_norm" in ops and graphs.replays >= 3, graphs


@pytest.mark.parametrize("adapts", [False, True])
def test_dpo(kitchen, adapts):
    def given():
        rows = dataset(prompt=texts(), chosen=texts(seed=1), rejected=texts(seed=2))
        return {"dataset": rows, "options": kitchen.training(), "lora": lora() if adapts else None}

    kitchen.train("DPO", given)


@pytest.mark.parametrize("adapts", [False, True])
def test_grpo(kitchen, adapts):
    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    def given():
        options = kitchen.training(
            num_generations=2, max_completion_length=8, max_steps=2, beta=0.1
        )
        names = {"dataset": dataset(prompt=texts()), "reward": reward, "options": options}
        return names | {"lora": lora() if adapts else None}

    _, graphs = kitchen.train("GRPO", given)
    assert "generate" in str(graphs.recorded) and graphs.replays >= 10, graphs


def test_qlora(kitchen):
    pytest.importorskip("bitsandbytes")
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer()(texts()).input_ids]
    ops, _ = kitchen.train("QLoRA", lambda: {"dataset": rows, "options": kitchen.training()})
    assert {"add_rms_norm", "_linear_cross_entropy"} <= ops


def test_sentence_transformers(kitchen):
    kitchen.save(tiny("bert").bert, tokenizer())
    ops, names = kitchen.cook(
        "sentence-transformers",
        lambda: {"texts": texts(6 * 32)},
        lambda names: torch.from_numpy(names["result"]),
    )
    assert "add_layer_norm" in ops and fusewise.graph_report(names["model"]).replays >= 3


def test_diffusers(kitchen):
    diffusers = pytest.importorskip("diffusers")
    torch.backends.cudnn.allow_tf32 = False  # Whether cuDNN uses it depends on the layout.
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 4, "attention_head_dim": 4}
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "layers_per_block": 1}
    blocks["up_block_types"] = "AttnUpBlock2D", "UpBlock2D"
    unet = diffusers.UNet2DModel(8, **sizes, **blocks)
    kitchen.save(diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()))
    ops, names = kitchen.cook(
        "A diffusers pipeline",
        lambda: {"options": {"num_inference_steps": 6, "output_type": "np"}},
        lambda names: torch.from_numpy(names["result"]),
    )
    assert "group_norm" in ops and fusewise.graph_report(names["pipeline"]).replays >= 3


def batch(mesh):
    return dict.fromkeys(("input_ids", "labels"), token_ids(seed=mesh.get_rank()))


def check_fsdp2(kitchen, mesh):
    def gradients(names):
        return [p.grad.full_tensor() for p in names["model"].parameters()]

    ops, _ = kitchen.cook("FSDP2", lambda: {"batch": batch(mesh)}, gradients)
    assert ops >= {*OF_A_DECODER, "_linear_cross_entropy"}


def check_deepspeed(kitchen, stage, expected, mesh):
    os.environ["LOCAL_RANK"] = str(mesh.get_rank())
    from deepspeed.utils import safe_get_full_fp32_param

    # With so large an eps, a step is proportional to its gradient.
    adam = {"type": "Adam", "params": {"lr": 1, "eps": 1, "torch_adam": True}}
    options = {"train_batch_size": 4, "optimizer": adam, "zero_optimization": {"stage": stage}}
    ops, _ = kitchen.cook(
        "DeepSpeed",
        lambda: {"batch": batch(mesh), "options": options},
        lambda names: [*map(safe_get_full_fp32_param, names["model"].parameters())],
    )
    assert ops >= expected


@pytest.fixture
def cpu_kitchen(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (kitchen := Kitchen("cpu", tmp_path)).save(tiny("llama"))
    return kitchen


def test_fsdp2(cpu_kitchen, tmp_path):
    on_two_ranks(tmp_path, partial(check_fsdp2, cpu_kitchen))


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed(cpu_kitchen, tmp_path):
    stages = {2: {*OF_A_DECODER, "_linear_cross_entropy"}, 3: {"rms_norm", "rope", "cross_entropy"}}
    checks = (partial(check_deepspeed, cpu_kitchen, *each) for each in stages.items())
    on_two_ranks(tmp_path, *checks)


def test_generation(kitchen):
    kitchen.save(tiny("llama", eos_token_id=None), tokenizer())
    ops, names = kitchen.cook("Generation", lambda: {"prompt": texts()[0]}, lambda n: n["result"])
    assert ops >= OF_A_DECODER and names["report"].graphs.replays >= 30
