"""The whole-model benchmark runs, and its contenders compute the same thing."""

import json

import pytest
import torch

pytest.importorskip("transformers")
from benchmarks import models


def test_the_tiny_benchmark(tmp_path):
    path = tmp_path / "models.json"
    models.main(["--tiny", "--rounds=1", f"--threads={torch.get_num_threads()}", f"--json={path}"])
    times = [row for row in json.loads(path.read_text())["rows"] if row["unit"] == "ms"]
    assert len(times) == 5
    for row in times:
        assert not row["errors"]
        assert row["values"]["fusewise"] > 0
        for result in row["result_rms"].values():
            assert result == pytest.approx(row["result_rms"]["eager"], rel=0.02)


def test_a_miss_is_reported():
    row = {"label": "llama, training step", "values": {"eager": 9, "liger": 5, "fusewise": 6}}
    (check,) = models._checks(row)
    assert (check.value, check.bound, check.met) == (1.2, 1.02, False)
