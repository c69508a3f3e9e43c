name: Wheels

on:
  pull_request:
    paths: [pyproject.toml, CMakeLists.txt, cmake/**, src/cpp/**, .github/workflows/wheels.yml]
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: scripts/absolute-links "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_SHA"
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-sdist
          path: dist/*.tar.gz

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64 }
          - { runner: macos-15, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: scripts/absolute-links "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_SHA"
      - run: python -m pip install "cibuildwheel>=3"
      - run: python -m cibuildwheel --archs ${{ matrix.arch }} --output-dir wheelhouse
      - if: runner.os == 'Linux'
        run: scripts/audit wheelhouse/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.arch }}
          path: wheelhouse/*.whl

  # The library links no CUDA, so every leg tests the same files: those that get published.
  cuda:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        cuda: ["12", "13"]
        libraries: ["", "-local"]
        python: ["3.11", "3.13"]
    name: cuda${{ matrix.cuda }}${{ matrix.libraries }} on Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          name: dist-x86_64
          path: wheelhouse
      - name: Install the wheel with its extra
        env:
          TAG: ${{ matrix.python == '3.11' && 'cp311-cp311' || 'cp312-abi3' }}
          EXTRA: cuda${{ matrix.cuda }}${{ matrix.libraries }}
        run: |
          wheel=$(echo wheelhouse/*-"$TAG"-*.whl)
          python -m pip install --no-cache-dir "${wheel}[$EXTRA]" pytest pytest-timeout
      - name: Install the compiler that a site's CUDA toolkit would have
        if: matrix.libraries == '-local'
        env:
          NVCC: ${{ matrix.cuda == '12' && 'nvidia-cuda-nvcc-cu12' || 'nvidia-cuda-nvcc==13.*' }}
        run: python -m pip install --no-cache-dir "$NVCC"
      - name: Check that torch is for the same CUDA major
        run: python -c 'import torch; assert torch.version.cuda.startswith("${{ matrix.cuda }}.")'
      - name: Compile for a GPU
        env:
          TORCH2JAX_TEST_CUDA: ${{ matrix.cuda }}
          JAX_PLATFORMS: cpu
          JAX_SKIP_CUDA_CONSTRAINTS_CHECK: "1"
        run: python -m pytest tests/gpu_compile
