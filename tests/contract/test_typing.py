"""What a user's type checker sees."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import npu_ops
from npu_ops import distributed
from npu_ops.ops.attention import sparse
from npu_ops.ops.indexer import lightning_indexer
from npu_ops.ops.metadata import rotary


def keywords_of(function):
    return {
        x.name for x in inspect.signature(function).parameters.values() if x.kind == x.KEYWORD_ONLY
    }


def test_the_typed_keywords_are_those_of_the_signatures():
    assert {*lightning_indexer._Options.__annotations__, "return_scores"} == keywords_of(
        npu_ops.lightning_indexer
    )
    assert {*sparse._Options.__annotations__, "return_lse"} == keywords_of(npu_ops.sparse_attention)
    named = keywords_of(npu_ops.RotaryConfig) - keywords_of(npu_ops.rotary_inv_freq)
    assert set(rotary._Parameters.__annotations__) == named


@pytest.mark.full
def test_mypy_catches_a_misspelt_keyword_of_every_op(tmp_path):
    pytest.importorskip("mypy", reason="needs the extra `dev`")
    lines, misspelt = ["import typing, npu_ops.distributed", "x: typing.Any"], set()
    for module in (npu_ops, distributed):
        for name in module.__all__:
            if inspect.isfunction(op := getattr(module, name)):
                given = inspect.signature(op).parameters.values()
                named = "".join(f"{x.name}=x, " for x in given if x.kind != x.VAR_KEYWORD)
                lines += [f"{module.__name__}.{name}({named}{more})" for more in ("", "topk=1")]
                misspelt.add(len(lines))
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    done = subprocess.run(
        command, cwd=Path(npu_ops.__file__).parents[1], capture_output=True, text=True
    )
    assert set(map(int, re.findall(r"program.py:(\d+): error", done.stdout))) == misspelt, (
        done.stdout
    )
