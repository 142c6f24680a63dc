#!/usr/bin/env bash
# Installs the last commit by each route that a user may take, and uses it from another folder.
#
#   scripts/check_install.sh [empty] [folder] [venv] [sdist] [wheel] [git]      (default: all)
#
# Each route is a full build; FUSEWISE_CUDA=0 shortens it. `empty` starts without torch. The others
# start with the torch that TORCH asks for (default: the newest), and must leave it in place.
source "$(dirname "$0")/common.sh"

(($#)) || set -- empty folder venv sdist wheel git
for route; do
  [[ $route =~ ^(empty|folder|venv|sdist|wheel|git)$ ]] || { echo "No such route: $route" >&2; exit 2; }
done

project=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

pip() { venv/bin/python -m pip --quiet "$@"; }
torch_version() { venv/bin/python -c 'import torch; print(torch.__version__)'; }

make_sdist() {
  pip install build 'setuptools>=77' ninja
  venv/bin/python -m build --sdist --no-isolation --skip-dependency-check --outdir dist clone >/dev/null
}

install_with_torch() {
  pip install "${TORCH:-torch}" numpy
  local before
  before=$(torch_version)
  case $1 in
    folder) pip install ./clone ;;
    venv) pip install --upgrade pip; pip install --use-feature=venv-isolation ./clone ;;
    sdist) make_sdist; pip install --no-cache-dir dist/*.tar.gz ;;
    wheel) pip wheel --no-deps --wheel-dir dist ./clone; pip install dist/*.whl ;;
    git) pip install --no-cache-dir "git+file://$project" ;;
  esac
  [[ $(torch_version) == "$before" ]] || { echo "torch $before was replaced" >&2; exit 1; }
}

for route; do
  echo "== $route"
  git clone --quiet "$project" clone
  if [[ $route == empty || ! -d venv ]]; then "${PYTHON:-python3}" -m venv --clear venv; fi
  if [[ $route == empty ]]; then pip install ./clone; else install_with_torch "$route"; fi
  rm -rf clone dist

  venv/bin/python - <<'PYTHON'
import pathlib, sys, fusewise
package = pathlib.Path(fusewise.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the copy that was installed"
assert (package / "py.typed").exists(), "py.typed was not installed"
PYTHON
  venv/bin/python -m fusewise
  pip uninstall --yes fusewise
done
echo "These routes work: $*"
