"""What the library costs before its first call: import time and size on disk."""

import statistics
import subprocess
import sys
from pathlib import Path

from fusewise import _C

from .targets import Check

_TIME_THE_IMPORT = """
import time, torch
start = time.perf_counter()
import fusewise
print(time.perf_counter() - start)
"""


def checks() -> dict[str, Check]:
    command = [sys.executable, "-c", _TIME_THE_IMPORT]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
    return {
        "import fusewise, after torch": Check(" ms", 1e3 * seconds, 100),
        "library size": Check(" MB", Path(_C.__file__).stat().st_size / 1e6, 30),
    }
