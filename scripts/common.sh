# What the scripts share. Sourcing it changes to the repository's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=$PWD/.venv
# uv compiles no bytecode, so without this every test process would compile JAX and torch again.
unset PYTHONDONTWRITEBYTECODE

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2 && exit 1; }

# Makes .venv from $PYTHON, with uv in it.
ensure_uv() {
  [[ -x $VENV/bin/uv ]] && return
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "torch2jax needs Python 3.11 or newer. Name one in PYTHON=."
  say "Creating .venv"
  "$python" -m venv "$VENV"
  "$VENV/bin/python" -m pip install --quiet uv
}

# uv_install PYTHON ARGUMENT...
uv_install() { "$VENV/bin/uv" pip install --quiet --python "$@"; }

# pip_install PYTHON ARGUMENT...: for torch, which is large. pip knows of the wheels and mirrors
# that a site has configured.
pip_install() { "$1" -m pip install --quiet --no-compile "${@:2}"; }

# from_pyproject KEY...: prints the list under those keys, an item a line.
from_pyproject() {
  "$VENV/bin/python" - "$@" <<'PY'
import functools, sys, tomllib
with open("pyproject.toml", "rb") as file:
    print(*functools.reduce(dict.__getitem__, sys.argv[1:], tomllib.load(file)), sep="\n")
PY
}

# build_wheel PYTHON [VARIANT]: builds against the pinned headers, and sets WHEEL to the result.
# The build environment is kept, so that only the C++ files that changed are compiled again.
build_wheel() {
  local dir
  dir=$PWD/build/$("$1" -c 'import sys; print(sys.implementation.cache_tag)')${2:+-$2}
  say "Building the wheel in ${dir#"$PWD"/}"
  [[ -x $dir/env/bin/python ]] || "$VENV/bin/uv" venv --quiet --clear --python "$1" "$dir/env"
  { from_pyproject build-system requires && echo cmake && echo ninja; } |
    uv_install "$dir/env/bin/python" --requirements -
  rm -rf "$dir/wheel"
  if ! PATH=$dir/env/bin:$PATH "$VENV/bin/uv" build --wheel --no-build-isolation \
    --python "$dir/env/bin/python" --config-setting "build-dir=$dir/cmake" \
    --out-dir "$dir/wheel" >"$dir/log" 2>&1; then
    cat "$dir/log" >&2
    die "The build failed. It needs a C++17 compiler and Python's headers."
  fi
  WHEEL=$(echo "$dir"/wheel/*.whl)
}

# Makes .venv, with torch in it.
ensure_torch() {
  ensure_uv
  "$VENV/bin/python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' &&
    return
  say "Installing torch"
  pip_install "$VENV/bin/python" "torch==2.13.0"
}

# set_up EXTRAS: brings .venv up to date with the source, and puts it first on PATH.
set_up() {
  ensure_torch
  build_wheel "$VENV/bin/python"
  say "Installing torch2jax[$1]"
  uv_install "$VENV/bin/python" --reinstall-package torch2jax-aot "${WHEEL}[$1]"
  export PATH=$VENV/bin:$PATH
}
