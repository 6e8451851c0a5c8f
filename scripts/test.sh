#!/usr/bin/env bash
# Runs the quick tests, or with --full all of them. Other arguments go to pytest.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" test,examples
cd "$root"
# One process for each core, so torch's own threads would only compete.
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
exec "$python" -m pytest -n auto --maxprocesses 8 --dist worksteal "$@"
