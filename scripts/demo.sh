#!/usr/bin/env bash
# Installs into .venv and runs the demo. Arguments go to `wmcg demo`.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
install_checkout
wmcg demo "$@"
