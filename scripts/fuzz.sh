#!/usr/bin/env bash
# Fuzzes the ops, with the C++ kernels under ASan and UBSan, and the cache loader:
#   scripts/fuzz.sh [SECONDS] [FIRST SEED]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" test
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; grep -sH . "$work"/*.seed; rm -rf "$work"' EXIT

mkdir "$work/source"
cp -r "$root"/{csrc,npu_ops,pyproject.toml,README.md,setup.py} "$work/source"
rm -f "$work"/source/npu_ops/*.so
sanitize="-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
CC=gcc CXX=g++ CFLAGS=$sanitize CXXFLAGS=$sanitize LDFLAGS=$sanitize \
  "$python" -m pip install --quiet --disable-pip-version-check --no-deps --target "$work/site" "$work/source"

cd "$work"
export PYTHONPATH=$work/site:$root/tests ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD
"$python" -c "import npu_ops._C as c; print(c.__file__)" | grep -qF "$work/site/"
"$python" -m fuzz loader "${1:-600}" "${2:-0}" &
"$python" -m fuzz ops "${1:-600}" "${2:-0}"
wait $!
