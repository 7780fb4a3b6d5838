# Sourced by demo.sh and test.sh: makes .venv, installs this checkout into it, and puts it on the PATH.
# Usage: install_checkout ['[extras]']
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Checks run side by side, and idle OpenMP threads that spin would take most of the CPU time.
export OMP_WAIT_POLICY=PASSIVE

install_checkout() {
    local venv=$root/.venv extras=${1:-}
    local stamp=$venv/.installed$extras
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python$(cat "$root/.python-version")}" -m venv "$venv"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $venv. The first time, PyTorch makes this take a few minutes."
        "$venv/bin/pip" install --quiet --editable "$root$extras"
        cp "$root/pyproject.toml" "$stamp"
    fi
    export PATH=$venv/bin:$PATH
}

# Where the package index lacks batchgeneratorsv2 0.3.10, pip installs nnU-Net 2.8.1. This puts 2.9.2 in front of it.
use_latest_nnunet() {
    local target=$root/.venv/nnunet-2.9.2
    python -c 'import nnunetv2.hub' 2>/dev/null && return
    [ -d "$target" ] || pip install --quiet --no-deps --target "$target" nnunetv2==2.9.2
    export PYTHONPATH=$target${PYTHONPATH:+:$PYTHONPATH} PATH=$target/bin:$PATH
}
