# Sourced by the other scripts: prepares .venv with this checkout installed in it.
# Takes the extras to install, such as "test,examples", and sets $root and $python.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python

(
  cd "$root"
  [[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv

  # Python sources are used in place, so only a change to the others needs a new build.
  sources=$({ pwd; find csrc setup.py pyproject.toml -type f | sort | xargs cat; } | cksum)
  installed=.venv/installed/${sources%% *}
  [[ -d $installed ]] && compgen -G 'npu_ops/_C.*.so' >/dev/null || rm -rf .venv/installed
  parts=(core ${1//,/ })
  if ! ls "${parts[@]/#/$installed/}" >/dev/null 2>&1; then
    echo "Installing npu_ops in .venv ..." >&2
    # torch comes first: left to the package's range, pip would take the newest CUDA build.
    "$python" -m pip install --quiet --disable-pip-version-check torch==2.13.0 >&2
    "$python" -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}" >&2
    mkdir -p "$installed"
    touch "${parts[@]/#/$installed/}"
  fi
)
