"""The code in the README and the docs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    page: page.read_text("utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def _programs(page):
    """A guide's blocks make one program. Pages for look-up also show signatures and fragments."""
    found = blocks(page, "python")
    if page.parent.name in ("reference", "development"):
        return [block for block in found if block.startswith("import ")]
    return ["\n".join(found)] if found else []


def where_it_runs(program):
    if "init_process_group" in program:
        return "ranks"
    return "npu" if re.search(r"""\.npu\b|["']npu["']""", program) else "cpu"


def programs(where):
    found = [
        pytest.param(program, id=name_of(page))
        for page in PAGES
        for program in _programs(page)
        if where_it_runs(program) == where
    ]
    assert found
    return found


def run(program):
    """Run a program, and then any tests that it defines."""
    names = {"__name__": "__main__"}
    exec(program, names)
    for name, test in list(names.items()):
        if name.startswith("test_"):
            test()
