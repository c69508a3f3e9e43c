"""Builds the mock for the running interpreter's torch, and prints the folder that it is in.

Everything goes under the interpreter's prefix and is named by a hash of what it was made from. So
all checkouts share one build, an edit compiles only the files that it reaches, and a process that
is still running keeps the libraries that it started with.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "src"
CACHE = Path(sys.prefix, "share", "mock-cuda")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
NVIDIA = TORCH.parent / "nvidia"
CUDA_INCLUDE = NVIDIA / "cu13/include"
# The sources of libmockcuda.so, which knows nothing of torch.
CORE = sorted(path for path in SOURCES.glob("*.cc") if path.stem != "torch_kernels")
# The sources name only the leading fields of a struct where the rest are to start empty.
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers")
FLAGS = ("-std=c++20", "-g1", "-fPIC", "-frounding-math", *WARNINGS)
# Each library that is replaced, and its code for "not supported".
REPLACED = {
    "libcuda.so.1": 801,
    "libcudart.so.13": 801,
    "libcublas.so.13": 15,
    "libcublasLt.so.13": 15,
    "libcufft.so.12": 16,
    "libcudnn.so.9": 3000,
    "libnvrtc.so.13": 11,
    "libnccl.so.2": 5,
    "libnvidia-ml.so.1": 3,
}


def run(*command):
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def fingerprint(files, *settings):
    """A hash of the files' contents, the settings, and the torch that they are built for."""
    digest = hashlib.sha256(repr((TORCH, settings)).encode())
    for file in (TORCH / "version.py", *files):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def with_headers(source):
    """The file, and those of our headers that it includes, directly or not."""
    found = {source}
    for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        found |= with_headers(SOURCES / name)
    return found


def compile_one(source):
    # The interpreter of XLA's kernels is where the time goes. The rest should compile quickly.
    flags = (*FLAGS, "-O2" if source.stem == "ptx" else "-O1")
    target = CACHE / f"{source.stem}-{fingerprint(sorted(with_headers(source)), flags)}.o"
    if not target.exists():
        folders = CUDA_INCLUDE, CUDA_INCLUDE / "cccl", NVIDIA / "nccl/include", TORCH / "include"
        partial = target.with_suffix(".partial")
        run("g++", *flags, *(f"-isystem{f}" for f in folders), "-c", source, "-o", partial)
        partial.replace(target)
    return target


def exported(library):
    rows = map(str.split, run("nm", "-D", "--defined-only", library).splitlines())
    return {row[2].partition("@")[0] for row in rows if row[1] in "TW"} - {"_init", "_fini"}


def link_stand_in(soname, code, core):
    """Makes a library of this name, in which whatever the core does not define says so."""
    if soname == "libcuda.so.1":  # The driver is in no wheel, but its header is.
        header = run("gcc", "-E", CUDA_INCLUDE / "cuda.h")
        names = set(re.findall(r"CUresult\s+(cu\w+)\s*\(", header))
    else:
        names = set().union(*map(exported, NVIDIA.glob(f"*/lib/{soname}")))
    lines = ["int mock_missing(const char*, int);"] + [
        f'int {name}() {{ return mock_missing("{name}", {code}); }}'
        for name in sorted(names - exported(core))
        if name.isidentifier()
    ]
    source = core.with_name(f"{soname}.c")
    source.write_text("\n".join(lines))
    linker = f"-Wl,-soname,{soname},--default-symver,--no-as-needed"
    run("gcc", "-w", "-fPIC", "-shared", linker, source, core, "-o", core.with_name(soname))


def build(folder):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels, *objects = pool.map(compile_one, (SOURCES / "torch_kernels.cc", *CORE))
    shutil.rmtree(folder, ignore_errors=True)  # What an interrupted build left.
    folder.mkdir()
    core = folder / "libmockcuda.so"
    run("g++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", core)
    for soname, code in REPLACED.items():
        link_stand_in(soname, code, core)
    libraries = f"-L{TORCH}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"
    run("g++", "-shared", kernels, core, *libraries, "-o", folder / "libmocktorch.so")
    # XLA looks here for its assembler and for libdevice.
    (folder / "toolkit/bin").mkdir(parents=True)
    run("gcc", "-O1", *WARNINGS, SOURCES / "ptxas.c", "-o", folder / "toolkit/bin/ptxas")
    (folder / "toolkit/bin/nvlink").symlink_to("ptxas")
    (folder / "toolkit/nvvm").symlink_to(NVIDIA / "cu13/nvvm")
    (folder / "finished").touch()


def main():
    if not (CUDA_INCLUDE / "cuda.h").exists():
        sys.exit(f"{sys.executable} has no CUDA 13 wheels. scripts/mock-gpu makes one that has.")
    folder = CACHE / fingerprint([Path(__file__), *sorted(SOURCES.iterdir())])
    if not (folder / "finished").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "finished").exists():  # Another process may have built it meanwhile.
                print(f"Building mock CUDA in {folder}", file=sys.stderr)
                build(folder)
    print(folder)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Mock CUDA did not build: {error.cmd[0]} failed.")
