name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  # The default build of torch brings gigabytes of CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        architecture: [x86_64, aarch64] # most Ascend hosts are Arm
        python: [cp310, cp311, cp312, cp313]
        include:
          - { architecture: x86_64, runner: ubuntu-24.04 }
          - { architecture: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    # Its old glibc lets the wheel install wherever torch's own wheels do.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.architecture }}
    timeout-minutes: 45
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
    steps:
      - uses: actions/checkout@v4
      - run: >-
          "$PYTHON" -m pip install torch==2.13.0 numpy safetensors pytest build auditwheel patchelf
      - run: scripts/wheel.sh dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.architecture }}
          path: dist/*.whl
