#!/usr/bin/env bash
# Compares vllm-ascend on the virtual NPU with transformers. Arguments go to pytest.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/setup_vllm.sh" test
cd "$root"
exec "$python" -m pytest -m vllm -rP tests/vllm "$@"
