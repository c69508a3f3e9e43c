name: Weekly

# The suites that are too long for every change. They find what a new release of a library breaks.
on:
  schedule:
    - cron: "43 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: derivatives of every operator
            command: TORCH2JAX_SWEEP=1 scripts/test tests/derivatives/test_operators.py tests/jax2torch/test_jax2torch.py
          - name: fusion of every operator
            command: TORCH2JAX_TEST_OPERATORS=all scripts/test tests/fusion
          - name: real libraries
            command: scripts/libraries
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}

  # It gives notice of what the next releases of JAX and torch will break.
  nightly:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: scripts/stacks nightly
        env:
          JAX_NIGHTLIES: ${{ vars.JAX_NIGHTLIES }}
          TORCH_NIGHTLIES: ${{ vars.TORCH_NIGHTLIES }}
