#!/usr/bin/env bash
# Runs the Triton kernels under compute-sanitizer, with the Python on the path. Needs a GPU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# torch's allocator would hide a read past one tensor's end, inside its own larger block.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
ours=_score,_bound,_collect,_repair,_sort_runs,_place,quantise,attend,merge,slots,_copy,_prolog
sanitized() {
  compute-sanitizer --error-exitcode 1 --kernel-name "regex=${ours//,/|}" python3 "$@"
}
sanitized -m npu_ops check --backend triton
sanitized -m pytest -q tests/test_triton.py -k "not compile"
sanitized -m pytest -q tests/gpu -k "split_keys or waits"
