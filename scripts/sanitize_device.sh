#!/usr/bin/env bash
# Runs the virtual NPU's own tests with its C++ under ASan and UBSan. Arguments go to pytest.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" test
cd "$root"

export CXX=g++ OMP_NUM_THREADS=1
export NPU_OPS_DEVICE_CXXFLAGS="-g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all"
"$python" -c "from npu_ops.compat.device import build; build.library()"
# Python frees little at its exit, so one of the tests looks for leaks instead.
ASAN_OPTIONS=detect_leaks=0 \
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  exec "$python" -m pytest --capture=sys tests/virtual_npu/test_{graphs,memory,refusals,tensors}.py "$@"
