"""The speed of the kernels that make FP8 operands, and what FP8 costs in quality."""

import json
from pathlib import Path
from typing import Any

import torch

import fusewise


def write(path: Path | None, key: str, results: Any, on_gpu: bool) -> None:
    machine = {
        "gpu": torch.cuda.get_device_name() if on_gpu else None,
        "cpu_isa": fusewise.build_info()["cpu_isa"],
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }
    if path:
        path.write_text(json.dumps({"machine": machine, key: results}) + "\n")
