#!/usr/bin/env bash
# Runs the Triton kernels under compute-sanitizer, with the Python on the path. Needs a GPU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# A read past one tensor's end would hide in torch's larger block, or without padding in the next.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
sanitized() {
  compute-sanitizer --error-exitcode 1 --padding 65536 python3 "$@"
}
sanitized -m npu_ops check --backend triton
sanitized -m pytest -q --full tests/backends/triton/test_{triton,selection,deepseek_v4,hopper_v4}.py \
  -k "not compile and not graph and not gigabytes"
sanitized -m pytest -q --full tests/backends/triton/test_on_a_gpu.py -k "split_keys or steadily or every_kind or waits or fast_rounding"
