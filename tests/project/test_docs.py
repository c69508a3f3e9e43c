"""The Python blocks of each page run, in order and in one namespace, and its links resolve."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.host,
    pytest.mark.filterwarnings("error::torch2jax.errors.StateWarning"),
]

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that needs a launcher or a GPU is marked `python title="..."`, and is only compiled.
BLOCK = re.compile(r"^```python( title=.*?)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_code_blocks(page, tmp_path, monkeypatch):
    text = page.read_text()
    for library in set(re.findall(r"^(?:import|from) (\w+)", text, re.MULTILINE)):
        pytest.importorskip(library)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    for block in BLOCK.finditer(text):
        code = compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        if not block[1]:
            exec(code, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readmes_links_can_be_made_absolute(tmp_path):
    (readme := tmp_path / "README.md").write_text((ROOT / "README.md").read_text())
    base = "https://example.org/team/project"
    subprocess.run([ROOT / "scripts/absolute-links", base, "abc", readme], check=True)
    links = re.findall(r"\]\(([^)]*)\)", readme.read_text())
    assert all(link.startswith("https://") for link in links)
    assert {f"{base}/raw/abc/docs/benchmark.png", f"{base}/blob/abc/docs/guide.md"} <= set(links)
