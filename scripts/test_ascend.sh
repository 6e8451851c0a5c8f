#!/usr/bin/env bash
# Checks the Ascend back ends with the vendor's own tools, and no device. Arguments go to pytest.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" test,examples,pypto
cd "$root"

# Kept off the path: without CANN, an installed torch_npu breaks `import torch`.
wheels() {
  [[ -d .venv/vendor/$1 ]] && return
  rm -rf .venv/vendor/partial
  "$python" -m pip install --quiet --disable-pip-version-check --no-deps \
    --target .venv/vendor/partial "${@:2}" >&2
  mv .venv/vendor/partial ".venv/vendor/$1"
}
wheels torch_npu-2.13.0 torch-npu==2.13.0
wheels mindiesd-3.1.0 mindiesd==3.1.0 einops

# The virtual NPU cannot be taken away again, so its tests have a process of their own.
ran=false
run() {
  local status=0
  "$python" "$@" || status=$?
  case $status in
    0) ran=true ;;
    5) ;; # the arguments select no test here
    *) exit $status ;;
  esac
}
run -m pytest --full -m ascend tests/backends "$@"
run -m npu_ops run -m pytest --full -m ascend tests/virtual_npu/test_pypto.py "$@"
$ran
