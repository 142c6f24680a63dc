#!/usr/bin/env bash
# Runs every static check, also after one has failed. It needs no build.
source "$(dirname "$0")/common.sh"

choose_python
pip_install --requirement scripts/lint-requirements.txt

failed=()
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

sources() { find csrc -name "*.$1"; }

clang_tidy() {
  local includes
  mapfile -t includes < <("$PYTHON" - <<'PYTHON'
import pathlib, sysconfig, torch
headers = pathlib.Path(torch.__file__).with_name("include")
for folder in headers, headers / "torch/csrc/api/include", sysconfig.get_path("include"):
    print(f"-isystem{folder}")
PYTHON
  )
  sources cpp | xargs -P "$(nproc)" -I {} clang-tidy --quiet {} -- \
    -std=c++20 -Icsrc -DFUSEWISE_WITH_CUDA -isystem"${CUDA_HOME:-/usr/local/cuda}/include" \
    "${includes[@]}"
}

check "ruff check" ruff check
check "ruff format" ruff format --check
check mypy mypy
check clang-format clang-format --dry-run --Werror $(for kind in h cpp cuh cu; do sources $kind; done)
check clang-tidy clang_tidy
fail_if_any "${failed[@]}"
