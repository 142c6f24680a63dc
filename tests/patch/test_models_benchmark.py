"""The whole-model benchmark runs, its contenders agree, and its verdicts are right."""

import json
import os
import time
from contextlib import closing

import pytest
import torch

pytest.importorskip("transformers")
from benchmarks.models import kernels, measure, targets
from benchmarks.models.__main__ import main
from benchmarks.models.log import Log
from benchmarks.models.worker import Worker
from benchmarks.models.workloads import WORKLOADS
from benchmarks.report import models as report
from benchmarks.report.results import Results, load

MACHINE = {"gpu": "H100", "torch": "2.11", "transformers": "5.17"}


def log_at(path, **machine):
    run = {"command": "the command", "started": "now", "machine": MACHINE | machine}
    return Log(path, run, tiny=False, profile=False)


@pytest.mark.parametrize("name", WORKLOADS)
def test_contenders_agree(name):
    pytest.importorskip(WORKLOADS[name].library)
    settings = measure.Settings("cpu", rounds=1, threads=torch.get_num_threads(), tiny=True)
    row = measure.in_turns(name, ["eager", "fusewise"], settings)
    assert row["fusewise"]["result"] == pytest.approx(row["eager"]["result"], rel=0.02)


def test_a_workload_leaves_no_setting_of_inductor_to_the_next():
    settings = measure.Settings("cpu", rounds=1, threads=torch.get_num_threads(), tiny=True)
    with torch._inductor.config.patch(coordinate_descent_tuning=True):
        measure.alone("llama_train", "eager", settings)
        assert not torch._inductor.config.coordinate_descent_tuning


def test_a_tiny_run_reaches_the_report(tmp_path):
    path = tmp_path / "models.json"
    options = ["--tiny", "--rounds=1", "--threads=1", "--contenders=fusewise", f"--json={path}"]
    assert main(["llama", *options]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["label"] for row in rows] == ["llama_train", "llama_decode"]
    assert "| Llama 3.2 1B, training |" in report.tables(Results(models=rows))
    with pytest.raises(SystemExit, match="--tiny"):
        load(tmp_path)


@pytest.mark.parametrize(
    "arguments", [["lama"], ["--contenders=egaer"], ["cpu", "--contenders=compile"], ["--rounds=0"]]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_a_worker_outlives_a_timeout_and_a_crash():
    with closing(Worker({"GREETING": "hello"}, os.getpid)) as worker:
        with pytest.raises(TimeoutError):
            worker.call(0.1, time.sleep, 600)
        with pytest.raises(RuntimeError, match="terminated"):
            worker.call(60, os._exit, 1)
        assert worker.call(60, os.getenv, "GREETING") == "hello"


@pytest.mark.parametrize(
    ("name", "met"),
    [
        ("llama_train", [True, False, False, False, True, True, False]),
        ("moe_train", [True, True, False, False, True, True, False]),
        ("vit_train", [True, True, True, False]),
        ("flux", [True, True, True, False]),
        ("llama_decode", [False, False]),
        ("qwen3_host", [False, False]),
        ("bert_host", [True, False]),
        ("minilm", [True, False]),
        ("bert_cpu", [True, False]),
    ],
)
def test_targets(name, met):
    measured = {
        "eager": {"ms": 140},
        "compile": {"ms": 100, "gib": 10},
        "liger": {"ms": 120, "gib": 7},
        "fusewise": {"ms": 96, "gib": 8, "patch_s": 3},
        "fusewise-logits": {"ms": 101, "gib": 10},
        "compile+fusewise": {"ms": 101},
    }
    assert [check.met for _, check in targets.checks(name, measured)] == met


def test_the_targets_of_graphs():
    measured = {
        "compile-whole": {"ms": 10},
        "fusewise": {"reserved_gib": 4, "gradients_gib": 1},
        "fusewise+graphs": {"ms": 11, "recording_s": 1, "reserved_gib": 5.5},
    }
    assert [check.met for _, check in targets.checks("smol_1k", measured)] == [False, True, True]


def test_the_mean_needs_every_main_row():
    rows = [
        {"label": name, "contenders": {"fusewise": {"ms": ms}, "compile": {"ms": 10}}}
        for name, ms in zip(WORKLOADS, [4, 16] * 6 + [8, 100], strict=False)
    ]
    assert targets.overall(rows).value == pytest.approx(0.8)
    assert targets.overall(rows[1:]) is None


def test_the_readme_leaves_out_a_failed_peer_and_the_memory_of_graphs():
    run = {"machine": MACHINE}
    contenders = {
        "fusewise": {"ms": 20, "gib": 3, "run": run},
        "fusewise+graphs": {"ms": 21, "gib": 7, "run": run},
        "torchao": {"error": "over the limit", "run": run},
    }
    text = report.for_readme(Results(models=[{"label": "flux", "contenders": contenders}]))
    assert text.endswith("| FLUX.1, inference |  |  | 20.0 (3.0) |  | 21.0 |  |")


def test_a_merge_checks_again(tmp_path):
    path = tmp_path / "models.json"
    first = log_at(path)
    first.add("wan", "compile", {"ms": 10, "first_step_s": 2, "one_layer_cold_s": 30})
    first.add("wan", "fusewise", {"ms": 12, "first_step_s": 1, "glue_ms": 3, "kernels": 70})
    first.add("wan", "compile+fusewise", {"error": "TimeoutError: over the limit"})
    text = report.tables(load(tmp_path))
    for part in ("**miss**: `fusewise` 1.200× compile", "5 not checked", "timed out", "2.0 (30)"):
        assert part in text

    second = log_at(path)
    second.merge([("wan", "fusewise")])
    second.add("wan", "fusewise", {"ms": 9})
    (row,) = load(tmp_path).models
    assert [(check["value"], check["met"]) for check in row["checks"]] == [(0.9, True)]
    with pytest.raises(SystemExit, match="gpu H100"):
        log_at(path, gpu="H200").merge([("wan", "fusewise")])


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "products"),
        ("void pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_execute_kernel__5x_cudnn", "products"),
        ("dgrad2d_c1_k1_nhwc_specialized", "products"),
        ("conv2d_c1_k1_nhwc_specialized", "products"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_3", "glue"),
        ("void at::native::vectorized_elementwise_kernel<4>", "glue"),
    ],
)
def test_kinds_of_kernel(kernel, kind):
    assert kernels.kind_of(kernel) == kind
