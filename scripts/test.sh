#!/usr/bin/env bash
# Installs fusewise and what the tests need, then runs them. Arguments go to pytest.
source "$(dirname "$0")/common.sh"

install_fusewise test
exec "$PYTHON" -m pytest "${ALL_CORES[@]}" "$@"
