#!/usr/bin/env bash
# Installs into .venv and runs the tests on nnU-Net 2.9. Arguments go to pytest.
# With WMCG_TEST_NNUNET=installed, they run on the release that pip has installed.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
install_checkout '[dev]'
[ "${WMCG_TEST_NNUNET:-}" = installed ] || use_latest_nnunet
cd "$root"
pytest --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
