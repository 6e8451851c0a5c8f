"""The docs' code and links. tests/virtual_npu/test_docs.py runs the code that needs a card."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from npu_ops import cli

from support import snippets
from support.snippets import PAGES, ROOT

EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=snippets.name_of)
# What torchrun would arrange, with no port to open.
JOIN_BY_FILE = """\
import functools, sys, torch.distributed as dist
dist.init_process_group = functools.partial(
    dist.init_process_group, init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2
)
"""


@pytest.mark.parametrize("program", snippets.programs("cpu"))
def test_the_programs_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets.run(program)


@pytest.mark.full
@pytest.mark.parametrize("program", snippets.programs("ranks"))
def test_the_programs_for_several_ranks_run(program, tmp_path):
    command = [sys.executable, "-c", JOIN_BY_FILE + program, (tmp_path / "store").as_uri()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@EACH_PAGE
def test_commands_name_real_files_and_options(page):
    for line in "".join(snippets.blocks(page, "bash")).replace("\\\n", "").splitlines():
        for path in re.findall(r"(?<![\w/])(?:scripts|examples|tests|\.ci)/[\w./-]+", line):
            assert (ROOT / path).exists(), line
        for arguments in re.findall(r"(?:-m npu_ops|npu-ops) ([^>&|#]*)", line):
            cli.parse(shlex.split(arguments))


@EACH_PAGE
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], name
