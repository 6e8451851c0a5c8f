import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}
PROGRAMS = [
    pytest.param(program, id=page.name)
    for page, text in PAGES.items()
    for program in re.findall(r"^```python\n(import .*?)^```", text, re.MULTILINE | re.DOTALL)
]
assert len(PROGRAMS) >= 5


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_programs_in_the_docs_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if ".npu()" in program:  # the device would outlast the test
        subprocess.run([sys.executable, "-m", "npu_ops", "run", "-c", program], check=True)
    else:
        exec(program, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+\.md)?(?:#([\w-]+))?\)", PAGES[page]):
        text = PAGES[(page.parent / name).resolve() if name else page]
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings)]
