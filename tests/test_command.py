"""`python -m fusewise`. No test here depends on a time."""

import math
import re
import subprocess
import sys

import pytest
import torch

import fusewise
from fusewise import __main__ as command
from fusewise._small_model import SmallModel


@pytest.fixture
def model_only(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fusewise"])
    monkeypatch.setattr(command, "_ops", list)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_it_shows_the_ops_and_the_model():
    run = subprocess.run([sys.executable, "-m", "fusewise"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for row in ("swiglu +bfloat16", r"inference \(ms\)", r"training step \(ms\)"):
        assert re.search(rf"^{row} .*\dx$", run.stdout, re.MULTILINE)
    assert run.stdout.endswith("All errors are within bounds.\n")


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("--unknown", 2)])
def test_arguments(argument, status, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fusewise", argument])
    with pytest.raises(SystemExit, match=str(status)):
        command.main()


def test_the_model_is_fused_throughout():
    report = fusewise.patch(SmallModel(layers=1, width=64, length=8))
    details = " ".join(entry.detail for entry in report.replaced.values())
    assert {"add_rms_norm", "rope", "gated_mlp"} <= set(re.findall(r"\w+", details))
    assert not report.left


@pytest.mark.parametrize("factor", [1.01, math.nan])
@pytest.mark.usefixtures("model_only")
def test_a_patched_model_that_differs_fails(factor, monkeypatch, capsys):
    def wrong_patch(model, patch=fusewise.patch):
        model.head.register_forward_hook(lambda module, inputs, logits: logits * factor)
        return patch(model)

    monkeypatch.setattr(fusewise, "patch", wrong_patch)
    monkeypatch.setitem(command.TRIALS, "cpu", command.TRIALS["cpu"]._replace(batch=(1, 8)))
    assert command.main() == 1
    assert capsys.readouterr().out.count("WRONG") == 2


@pytest.mark.parametrize(("has_bfloat16", "why"), [(False, "bfloat16"), (True, "memory")])
def test_a_gpu_that_cannot_run_the_model_is_no_failure(has_bfloat16, why, monkeypatch, capsys):
    def out_of_memory(device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr(command, "_model_table", out_of_memory)
    assert command._gpu_model_table()
    assert why in capsys.readouterr().out
