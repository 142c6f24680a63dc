"""`python -m fusewise.coverage`."""

import runpy
import sys

import pytest

pytest.importorskip("transformers")


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["coverage", *arguments])
    runpy.run_module("fusewise.coverage", run_name="__main__")


def test_the_table(monkeypatch, capsys):
    run(monkeypatch, "llama", "gpt2")
    lines = capsys.readouterr().out.splitlines()
    assert lines[2:4] == [
        "| llama | yes | yes |  |  | yes | yes | yes |",
        "| gpt2 |  |  |  |  | yes |  | yes |",
    ]
    assert "| all gated MLPs and RMSNorms | 1 | 1 (100%) |" in lines


def test_an_unknown_type_is_refused(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, "lama")
    assert "has no causal model 'lama'" in capsys.readouterr().err
