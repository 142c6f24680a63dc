"""The benchmark's formulas, floors, verdicts and report. No test here depends on a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fusewise

from . import measure
from .case import Case
from .report import __main__ as report
from .report.results import load
from .suites import EVERY_WORKLOAD, Row
from .targets import checks
from .workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
TRIAL = measure.Settings("cpu", ("eager",), rounds=1, threads=1, tiny=True)


def test_every_op_has_a_workload():
    assert {workload.op for workload in WORKLOADS.values()} == set(fusewise.reference.__all__)


@pytest.mark.parametrize("workload", EVERY_WORKLOAD.values(), ids=EVERY_WORKLOAD)
def test_eager_formula_computes_the_op(workload):
    row = Row("large", workload.name, workload.large, "float32", workload.differentiable)
    assert measure.measure(row.tiny(), TRIAL)["errors"] == {}


def test_wrong_result_is_an_error(monkeypatch):
    monkeypatch.setattr(fusewise, "gelu", torch.sigmoid)
    result = measure.measure(Row("large", "gelu", (8, 64)), TRIAL)
    assert "differs from eager's" in result["errors"]["fusewise"]


@pytest.mark.parametrize(
    ("name", "forward", "with_backward"),
    [("gelu", 2, 5), ("swiglu, packed", 1.5, 4), ("add", 3, 3), ("sub", 3, 5), ("sign", 2, 3)],
)
def test_floor_counts_passes_over_x(name, forward, with_backward):
    with FakeTensorMode():
        least = [Case(Row("large", name, (8, 64), backward=b), "cpu").least_bytes for b in (0, 1)]
    assert least == [passes * 8 * 64 * 2 for passes in (forward, with_backward)]


@pytest.mark.parametrize(
    ("row", "times", "met"),
    [
        (Row("large", "gelu", (1, 1)), {"floor": 94, "eager": 200, "liger": 99}, [False, True]),
        (Row("large", "gelu", (1, 1), backward=True), {"floor": 94, "compile": 97}, [True, False]),
        (Row("call", "gelu", (1, 1)), {"torch.ops": 120, "one op": 100}, [False]),
        (Row("call", "add", (1, 1)), {"torch.ops": 120, "one op": 100}, [True]),
        (Row("cpu", "silu", (1, 1)), {"eager": 300, "compile": 200}, [False]),
        (Row("cpu", "silu", (1, 1), "float32"), {"eager": 300, "compile": 200}, [True]),
        (Row("token", "sigmoid_topk", (1, 1)), {"compile": 290}, [False]),
    ],
)
def test_targets(row, times, met):
    assert [check.met for check in checks(row, {"us": times | {"fusewise": 100}})] == met


def test_run_writes_its_rows_and_the_report_refuses_a_trial(tmp_path):
    arguments = ["headline", "--tiny", "-k", "bias_gelu.*bfloat16", "--peers", "eager"]
    command = [sys.executable, "-m", "benchmarks", *arguments, "--out", tmp_path / "run.json"]
    subprocess.run(command, cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert [set(row["us"]) for row in rows] == [{"fusewise", "eager", "floor"}] * 2
    with pytest.raises(SystemExit, match="--tiny"):
        load(tmp_path)


@pytest.mark.parametrize("name", report.PAGES)
def test_page_shows_the_current_results(name):
    page = (ROOT / name).read_text(encoding="utf-8")
    current = report.filled(page, load(ROOT / "benchmarks" / "results"))
    assert page == current, "run python -m benchmarks.report"
