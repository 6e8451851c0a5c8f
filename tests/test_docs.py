import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page", ["README.md", "docs/ops.md", "docs/indexer.md", "docs/quantisation.md"]
)
def test_the_programs_in_the_docs_run(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    programs = re.findall(r"^```python\n(import .*?)^```", text, re.MULTILINE | re.DOTALL)
    assert programs
    for program in programs:
        exec(program, {})
