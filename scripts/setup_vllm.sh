# Sourced by the other scripts: as setup.sh, and then puts vllm and vllm-ascend on PYTHONPATH.
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" "examples,triton${1:+,$1}"

# Kept out of .venv's own packages, and without their dependencies, which include another torch.
requirements=$root/examples/vllm_ci/requirements.txt
packages=$root/.venv/vllm/$(cksum <"$requirements" | cut -d ' ' -f 1)
if [[ ! -d $packages ]]; then
  echo "Installing vllm and vllm-ascend in .venv/vllm (1.3 GB) ..." >&2
  rm -rf "$root/.venv/vllm"
  "$python" -m pip install --quiet --disable-pip-version-check --no-deps \
    --target "$packages.partial" --requirement "$requirements" >&2
  mv "$packages.partial" "$packages"
fi
export PYTHONPATH=$packages:$root/examples/vllm_ci/stubs${PYTHONPATH:+:$PYTHONPATH}
export VLLM_CACHE_ROOT=$root/.venv/vllm/cache
