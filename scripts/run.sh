#!/usr/bin/env bash
# Installs fusewise, then prints its error and speed against eager PyTorch.
source "$(dirname "$0")/common.sh"

install_fusewise
exec "$PYTHON" -m fusewise
