name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The default build of torch brings gigabytes of CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  x86-64:
    runs-on: ubuntu-24.04
    # As root in Debian, so that .ci/run can install its tools. --init reaps the tests' orphans.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size 2g
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  aarch64:
    runs-on: ubuntu-24.04-arm
    container:
      image: python:3.11-bookworm
      options: --init --shm-size 2g
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test.sh -q
