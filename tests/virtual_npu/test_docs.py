"""The programs in the README and the docs that were written for a card."""

import pytest

from support import snippets


@pytest.mark.parametrize("program", snippets.programs("npu"))
def test_the_programs_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets.run(program)
