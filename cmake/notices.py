"""Writes the notices of the third-party code that is compiled into the library.

They are read from the packages that the build uses, so they are always those of the very versions
that were compiled. Usage: notices.py NANOBIND_DIR XLA_INCLUDE_DIR OUTPUT
"""

import importlib.metadata
import re
import sys
from pathlib import Path

RULE = "=" * 80
COMMENT = r"/\*+(.*?)=*\*/"
# jaxlib's file has the licences of all that jaxlib bundles. We use only some of XLA's headers.
APACHE_LICENSE = r"( *Apache License\s+Version 2\.0.*?END OF TERMS AND CONDITIONS)"


def find(pattern: str, text: str, source: object) -> str:
    match = re.search(pattern, text, re.DOTALL)
    if match is None:
        sys.exit(f"{source} does not have the notice that {__file__} expects.")
    return match[1]


def header_notice(header: Path) -> str:
    """The comment at the top of a C++ file."""
    comment = find(COMMENT, header.read_text(encoding="utf-8"), header)
    return re.sub(r"(?m)^ \* ?", "", comment).strip()


def package_license(name: str, folder: Path) -> tuple[str, str]:
    """The version and the licence of the package that is installed in `folder`."""
    for package in importlib.metadata.distributions(name=name, path=[str(folder)]):
        for file in package.files or []:
            if file.parts[0].endswith(".dist-info") and file.name.startswith("LICENSE"):
                return package.version, file.read_text(encoding="utf-8")
    sys.exit(f"{folder} has no {name} with a licence. Install {name} into the build environment.")


def notices(nanobind: Path, xla_include: Path) -> dict[str, str]:
    nanobind_version, nanobind_license = package_license("nanobind", nanobind.parent)
    jaxlib_version, jaxlib_licenses = package_license("jaxlib", xla_include.parents[1])
    robin_map = header_notice(nanobind / "ext/robin_map/include/tsl/robin_map.h")
    xla = header_notice(xla_include / "xla/ffi/api/ffi.h")
    apache = find(APACHE_LICENSE, jaxlib_licenses, "jaxlib's licence file")
    return {
        f"nanobind {nanobind_version}": nanobind_license.strip(),
        "tsl::robin_map, as bundled with nanobind": robin_map,
        f"XLA's FFI headers, from jaxlib {jaxlib_version}": f"{xla}\n\n{apache}",
    }


def main() -> None:
    nanobind, xla_include, output = (Path(argument).absolute() for argument in sys.argv[1:])
    sections = ["torch2jax's compiled library contains the following third-party code."]
    for title, text in notices(nanobind, xla_include).items():
        sections.append(f"{RULE}\n{title}\n{RULE}\n\n{text}")
    output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
