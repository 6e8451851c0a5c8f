#!/usr/bin/env bash
# Builds a wheel from the sdist, repairs it, and tests it outside the checkout:
#   scripts/wheel.sh [FOLDER, by default dist]
# $PYTHON must have the package's dependencies, and pytest, build, auditwheel and patchelf.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
out=$(realpath -m "${1:-$root/dist}")
python=$("${PYTHON:-python3}" -c "import sys; print(sys.executable)")
PATH=$(dirname "$python"):$PATH # for patchelf
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# A missing tool should fail now, and not after the build.
patchelf --version
"$python" -m auditwheel --version
echo "Building the wheel. This takes a few minutes." >&2
"$python" -m build --quiet --outdir built "$root" >/dev/null
# A bundled libgomp would be a second thread pool, next to torch's.
"$python" -m auditwheel repair --exclude libgomp.so.1 --wheel-dir repaired built/*.whl
"$python" -m pip install --quiet --disable-pip-version-check --no-deps --target site repaired/*.whl
test -z "$(find site -name 'libgomp*')"
test -f site/npu_ops/py.typed

cp -r "$root"/examples/{attention_layer.py,decode.py,ascend_ci} .
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} NPU_OPS_BACKEND=cpu
"$python" -c "import npu_ops._C as c; print(c.__file__)" | grep -F "$work/site/"
"$python" -m npu_ops info
"$python" -m npu_ops check
"$python" decode.py
"$python" attention_layer.py --prompt 8
unset NPU_OPS_BACKEND
XDG_CACHE_HOME=$work/cache site/bin/npu-ops run -m pytest -q ascend_ci

mkdir -p "$out"
cp -v repaired/*.whl "$out"
