"""`python -m fusewise`. No test here depends on a time."""

import math
import re
import subprocess
import sys

import pytest
import torch

import fusewise
from fusewise import __main__ as command
from fusewise import _self_check
from fusewise._compare import state, trial
from fusewise._small_model import SmallModel
from support.tiny_models import tiny


@pytest.fixture
def model_only(monkeypatch):
    monkeypatch.setattr(_self_check, "_ops", list)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_it_shows_the_ops_and_the_model():
    run = subprocess.run([sys.executable, "-m", "fusewise"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for row in ("swiglu +bfloat16", r"inference \(ms\)", r"training step \(ms\)"):
        assert re.search(rf"^{row} .*\dx$", run.stdout, re.MULTILINE)
    assert run.stdout.endswith("All errors are within bounds.\n")


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("--unknown", 2), ("--fp8", 2)])
def test_arguments(argument, status):
    with pytest.raises(SystemExit, match=str(status)):
        command.main([argument])


def test_the_model_is_fused_throughout():
    report = fusewise.patch(SmallModel(layers=1, width=64, length=8))
    details = " ".join(entry.detail for entry in report.replaced.values())
    assert {"add_rms_norm", "rope", "gated_mlp"} <= set(re.findall(r"\w+", details))
    assert not report.left


@pytest.mark.parametrize("factor", [1.01, math.nan])
@pytest.mark.usefixtures("model_only")
def test_a_patched_model_that_differs_fails(factor, monkeypatch, capsys):
    def wrong_patch(model, patch=fusewise.patch):
        model.head.forward = lambda x: factor * x @ model.head.weight.T
        return patch(model)

    monkeypatch.setattr(state, "patch", wrong_patch)
    monkeypatch.setitem(_self_check.TRIALS, "cpu", _self_check.TRIALS["cpu"]._replace(batch=(1, 8)))
    assert command.main([]) == 1
    assert capsys.readouterr().out.count("WRONG") == 2


@pytest.mark.usefixtures("model_only")
def test_a_small_gradient_that_differs_fails(monkeypatch, capsys):
    """It is lost among all gradients as one."""

    def wrong_patch(model, patch=fusewise.patch):
        norm = next(m for m in model.modules() if [p.ndim for p in m.parameters()] == [1])
        weight = norm.weight
        norm.forward = lambda x: torch.nn.functional.rms_norm(
            x, weight.shape, weight + 2e-4 * (weight - weight.detach()), 1e-6
        )
        return patch(model)

    monkeypatch.setattr(state, "patch", wrong_patch)
    monkeypatch.setitem(_self_check.TRIALS, "cpu", _self_check.TRIALS["cpu"]._replace(batch=(1, 8)))
    assert command.main([]) == 1
    assert capsys.readouterr().out.count("WRONG") == 1


@pytest.mark.parametrize(("has_bfloat16", "why"), [(False, "bfloat16"), (True, "memory")])
def test_a_gpu_that_cannot_run_the_model_is_no_failure(has_bfloat16, why, monkeypatch, capsys):
    def out_of_memory(device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr(_self_check, "_model_table", out_of_memory)
    assert _self_check._gpu_model_table()
    assert why in capsys.readouterr().out


_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2}
_IMAGES = _SIZES | {"image_size": 16, "patch_size": 8}
_WHISPER = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8}
_WHISPER |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
OTHERS = {
    "BertModel": _SIZES,
    "BertForSequenceClassification": _SIZES,
    "GPT2ForSequenceClassification": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "BertForMultipleChoice": _SIZES,
    "RobertaForMaskedLM": _SIZES | {"max_position_embeddings": 20},
    "ViTForImageClassification": _IMAGES,
    "CLIPModel": {"text_config": _SIZES, "vision_config": _IMAGES},
    "WhisperForConditionalGeneration": _WHISPER,
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(name):
        if name in OTHERS:
            cls = getattr(pytest.importorskip("transformers"), name)
            cls(cls.config_class(**OTHERS[name])).save_pretrained(tmp_path)
        else:
            tiny(name).save_pretrained(tmp_path)
        return str(tmp_path)

    monkeypatch.setattr(trial, "_MOST_ROUNDS", 3)
    return save


def errors_in(printed):
    rows = re.findall(r"^  (\S+) +\de?\S+ +(\d\S+)$", printed, re.MULTILINE)
    return {name: float(error) for name, error in rows}


@pytest.mark.parametrize("step", ["training", "inference"])
@pytest.mark.parametrize(
    "name", ["llama", "t5", "bert", *sorted({*OTHERS} - {"BertForMultipleChoice"})]
)
def test_a_checkpoint(device, name, step, saved, capsys):
    assert (
        command.main(
            [
                saved(name),
                "--batch",
                "2",
                "--tokens",
                "8",
                "--step",
                step,
                "--device",
                device,
                "--dtype",
                "float32",
            ]
        )
        == 0
    )
    errors = errors_in(printed := capsys.readouterr().out)
    assert ("gradients" in errors) == (step == "training") and "Fused ops that ran" in printed
    assert max(errors.values()) < 1e-4


def test_generating(device, saved, capsys):
    options = ["--graphs", "--tokens", "4", "--device", device, "--dtype", "float32"]
    assert command.main([saved("llama"), "--step", "generate", *options]) == 0
    assert errors_in(capsys.readouterr().out) == {"tokens": 0}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", ["--step", "generate"], "cannot generate"),
        ("bert", ["--tokens", "600"], "room for 510"),
        ("bert", ["--batch", "0"], "no positive integer"),
        ("BertForMultipleChoice", [], "call fusewise.compare"),
        (None, [], "Cannot compare"),
    ],
)
def test_what_cannot_be_compared(name, options, message, saved, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([saved(name) if name else str(tmp_path), *options])
    assert message in capsys.readouterr().err
