# Sourced by the other scripts. It changes to the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The versions that the tests are known to pass with, or with FUSEWISE_NEWEST=1 the latest.
if [[ ${FUSEWISE_NEWEST:-0} == 1 ]]; then
  TORCH='torch>=2.11' VERSIONS=(--upgrade --upgrade-strategy eager)
else
  TORCH='torch==2.16.0' VERSIONS=(--constraint scripts/constraints.txt)
fi

has_torch() {
  "$1" -c 'import sys, torch; sys.exit(torch.__version__ < "2.11.0.dev0")' 2>/dev/null
}

# Sets PYTHON: the caller's (python3 by default) if it has a recent torch, and otherwise .venv's.
choose_python() {
  PYTHON=${PYTHON:-python3}
  if ! has_torch "$PYTHON"; then
    if ! has_torch .venv/bin/python; then
      echo "$PYTHON has no torch 2.11 or newer, so it is installed into $PWD/.venv (a large download)"
      "$PYTHON" -m venv .venv
      .venv/bin/python -m pip install --quiet "$TORCH" numpy
    fi
    PYTHON=$PWD/.venv/bin/python
  fi
  # The build looks for ninja there, and lint.sh for its tools.
  PATH=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH
  export PYTHON PATH
}

# pip install, with torch held at its version: timm's torchvision would otherwise replace it.
pip_install() {
  local version
  version=$("$PYTHON" -c 'import importlib.metadata as m; print(m.version("torch"))')
  "$PYTHON" -m pip install --quiet "torch==$version" "$@"
}

# Without a GPU the CUDA kernels would take most of the build's time, and never run.
choose_devices() {
  [[ -z ${FUSEWISE_CUDA:-}${TORCH_CUDA_ARCH_LIST:-} ]] || return 0
  "$PYTHON" -c 'import sys, torch; sys.exit(torch.cuda.device_count() > 0)' || return 0
  echo "No GPU is visible, so this build is for the CPU. FUSEWISE_CUDA=1 adds the GPU kernels."
  export FUSEWISE_CUDA=0
}

# Builds fusewise in place, and installs it with the extras named, as in: install_fusewise test
install_fusewise() {
  choose_python
  choose_devices
  pip_install 'setuptools>=77' ninja numpy
  # The build reads only its headers.
  pip_install --no-deps "$(grep --only-matching 'nvidia-cutlass==[0-9.]*' pyproject.toml)"
  echo "Building fusewise for $PYTHON. The first build takes a few minutes."
  mkdir -p build
  # Of all that pip prints, this shows fusewise's own notes, and each file as it is compiled.
  local progress='s|^ *(fusewise: .*)|\1|p; s|^ *(\[[0-9]+/[0-9]+\]).* -c [^ ]*/([^ /]+) .*|\1 \2|p'
  pip_install --verbose --verbose --no-build-isolation "${VERSIONS[@]}" \
    --editable ".${1:+[$1]}" 2>&1 | tee build/install.log |
    sed --unbuffered --quiet --regexp-extended "$progress" ||
    { tail --lines 60 build/install.log; echo "The whole log is $PWD/build/install.log"; exit 1; } >&2
}

fail_if_any() {
  (($# == 0)) || { printf 'Failed: %s\n' "$@" >&2; exit 1; }
}

ALL_CORES=(--numprocesses auto --maxprocesses 8)
# pytest's arguments for the tests that drive the kernels, with the option --sample.
KERNEL_TESTS=(-p scripts.sample_tests --quiet --ignore benchmarks --ignore tests/pytorch
  --ignore tests/patch --ignore tests/graphs --ignore tests/products/test_nn_modules.py
  --ignore tests/test_command.py --ignore tests/test_compare.py)
