#!/usr/bin/env bash
# Checks and times the GPU path in stages. It uses the active environment, which needs the extra `dev`, and no network.
# Usage: scripts/gpu_check.sh [--quick] [--tiny] [--stages correctness,speed,commands,tiles] [DIRECTORY]
exec python "$(dirname "$0")/gpu_check/run_stages.py" "$@"
