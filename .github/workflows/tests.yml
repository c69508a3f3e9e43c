name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  TORCH2JAX_WERROR: "ON"

jobs:
  main:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/lint
      - run: scripts/test
      - run: scripts/test -m slow
      - run: scripts/gpu-compile 12 13

  mock-gpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/mock-gpu
        env:
          PIP_NO_CACHE_DIR: "1" # The runner's disk has room for the CUDA wheels only once.

  stack:
    strategy:
      fail-fast: false
      matrix:
        # The weekly run adds the newest Python.
        stack: ${{ fromJSON((github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && '["oldest", "newest", "latest"]' || '["oldest", "newest"]') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: scripts/stacks ${{ matrix.stack }}
      - run: scripts/audit

  sanitize:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/sanitize
