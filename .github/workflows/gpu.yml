name: GPU

# Started by hand only: a pull request must never run on the self-hosted machine unasked.
on:
  workflow_dispatch:
    inputs:
      extra:
        description: The extra that suits the runner's GPU and driver
        type: choice
        options: [cuda13, cuda12]
      wheels-run:
        description: The id of a Wheels or Release run whose wheel to test. Empty builds the source.
        type: string

permissions:
  actions: read # To download another run's wheels.
  contents: read

jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    env:
      EXTRA: ${{ inputs.extra }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m venv .venv

      - name: Test a build from source
        if: inputs.wheels-run == ''
        run: |
          .venv/bin/python -m pip install ".[$EXTRA,test]" nanobind scikit-build-core psutil
          PYTHON=.venv/bin/python scripts/gpu

      - if: inputs.wheels-run != ''
        uses: actions/download-artifact@v5
        with:
          run-id: ${{ inputs.wheels-run }}
          github-token: ${{ github.token }}
          pattern: dist-*
          merge-multiple: true
          path: wheelhouse
      - name: Test the prebuilt wheel
        if: inputs.wheels-run != ''
        run: |
          wheel=$(echo wheelhouse/*-cp312-abi3-*linux*"$(uname -m)".whl)
          .venv/bin/python -m pip install "${wheel}[$EXTRA,test]" psutil
          PYTHON=.venv/bin/python scripts/gpu --wheel "$wheel"
