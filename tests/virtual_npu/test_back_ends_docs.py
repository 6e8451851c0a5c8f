"""The programs in the README and the docs, with their tensors and caches on the card."""

import re
from pathlib import Path

import pytest
import torch

import npu_ops
from npu_ops import compat, dispatch, testing

from support.reference_calls import reference_ops_on_npu
from support.snippets import where_it_runs

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
PROGRAMS = [
    pytest.param(page.name, program, id=page.name)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if page.name != "deepseek-v4.md"  # its small sizes and MXFP4 are outside the vendor's limits
    for program in re.findall(r"^```python\n(import .*?)^```", page.read_text("utf-8"), re.M | re.S)
    # Programs that choose their own device run as they are, in the two files named test_docs.py.
    if where_it_runs(program) == "cpu" and "compat" not in program and "cuda" not in program
]
assert len(PROGRAMS) >= 9
# What a page forces onto the reference, or shows though it has no Ascend kernel.
ON_THE_REFERENCE = {
    "ops.md": {"lightning_indexer_scores"},
    "decoder-info.md": {"build_decoder_info"},
    "kv-cache.md": {"kv_encode", "kv_attend"},
    "quantisation.md": {"block_dequant"},
}


@pytest.fixture
def on_the_card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dispatch, "_warned", set())
    for function in (testing.indexer_inputs, npu_ops.PagedCache.__init__, npu_ops.KVCache.__init__):
        monkeypatch.setitem(function.__kwdefaults__, "device", "npu")
    with torch.device("npu"):
        yield


@pytest.mark.parametrize(("page", "program"), PROGRAMS)
@pytest.mark.usefixtures("on_the_card")
def test_no_call_falls_to_the_reference(chip, page, program):
    """A fall also warns, which is an error here."""
    if "dst_type=torch.float8" in program and chip != "A5":  # no other chip has fp8
        with pytest.raises(UserWarning, match="dst_type: expected int8"):
            exec(program, {})
        return
    with reference_ops_on_npu() as slow, compat.trace() as counts:
        exec(program, {})
    assert slow <= ON_THE_REFERENCE.get(page, set())
    assert counts.launches or "torch" not in program
