#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest:  scripts/test.sh -m slow
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" test,examples
cd "$root"
exec "$python" -m pytest "$@"
