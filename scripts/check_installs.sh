#!/usr/bin/env bash
# Installs a built wheel, and the last commit by its git URL, into new environments, and runs the demo from each.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
install_checkout '[dev]'
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
dependencies=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
nnunet=$(python -c 'from importlib.metadata import version; print(version("nnunetv2"))')
pip wheel --quiet --no-deps --wheel-dir "$temporary_directory" "$root"

check_install() {
    local name=$1 source=$2
    shift 2
    python -m venv "$temporary_directory/$name"
    # nnU-Net is installed again so that its commands start this environment's Python, and setuptools for its .pth file.
    "$temporary_directory/$name/bin/pip" install --quiet --no-deps "$source" "nnunetv2==$nnunet" setuptools
    # The other dependencies come from .venv. Its own .pth files do not run, so the checkout is not importable.
    echo "$dependencies" >"$(echo "$temporary_directory/$name"/lib/python*/site-packages)/dependencies.pth"
    (cd "$temporary_directory" && "$name/bin/wmcg" demo "$name demo" "$@") | tee "$temporary_directory/$name.log"
}

export OMP_NUM_THREADS=1
check_install git "git+file://$root" --epochs 1 &
check_install wheel "$(echo "$temporary_directory"/*.whl)"
wait $!
grep -Eq 'unseen phantoms.* mean 0\.[89]' "$temporary_directory/wheel.log" || { echo "The demo did not learn." >&2; exit 1; }
