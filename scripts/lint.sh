#!/usr/bin/env bash
# Checks the style and the types. Needs clang-format.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" test,examples,dev,pypto,triton
cd "$root"
"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -m mypy
find csrc tests/native npu_ops/compat/device/csrc -name '*.h' -o -name '*.cpp' | xargs clang-format --dry-run --Werror
