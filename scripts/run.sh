#!/usr/bin/env bash
# Runs an example, by default decode:  scripts/run.sh [EXAMPLE] [ITS OPTIONS]
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")

example=decode
if [[ $# -gt 0 && $1 != -* ]]; then
  example=$(basename -- "${1,,}" .py)
  shift
fi
if [[ $example == vllm ]]; then
  source "$here/setup_vllm.sh" ""
  exec "$python" "$root/examples/vllm_ci/compare.py" "$@"
fi
if [[ ! -f $here/../examples/$example.py ]]; then
  echo "No example is named '$example'. Choose from:" \
    $(basename -s .py "$here"/../examples/*.py) vllm >&2
  exit 2
fi

case $example in
  attention_layer | context_parallel | decode | deepseek_v4) extras= ;;
  *) extras=examples ;;
esac
source "$here/setup.sh" "$extras"
exec "$python" "$root/examples/$example.py" "$@"
