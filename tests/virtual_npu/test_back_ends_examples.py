"""The scripts in examples/ with --device npu, and `check`, as a user with a card runs them."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from npu_ops import compat
from npu_ops.backends import BACKENDS
from npu_ops.backends.ascend.chips import CANN_VERSIONS
from npu_ops.cli import main
from npu_ops.compat.device.registration import register

from support import torchrun
from support.reference_calls import reference_ops_on_npu

pytestmark = pytest.mark.full

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--device=npu", *arguments])
        with reference_ops_on_npu() as slow:
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        output = capsys.readouterr().out
        assert not slow
        assert "Back end: torch_npu (the vendor's operators, on a virtual" in output
        assert not re.search(r"\bms\b", output)  # the host's times are not a card's
        return output

    return run


def test_decode(chip, run):
    output = run("decode", "--context=2175", "--steps=2")
    assert output.count("matches the reference") == 2
    assert re.search(r"A step is \d+ launches", output)


def test_attention_layer_replays_its_step_across_a_page_boundary(run):
    output = run("attention_layer", "--history=2173", "--prompt=2", "--steps=3")
    assert re.search(r"^all, in a graph +1$", output, re.M)
    replayed, at_once = map(float, re.findall(r"differs by (.*)\.", output))
    assert replayed == 0
    assert at_once < 0.05  # a near tie may swap a key


def test_context_parallel_over_hccl():
    script = [EXAMPLES / "context_parallel.py", "--device=npu", "--context=2303", "--steps=2"]
    done = torchrun.on_two_ranks(*script)
    assert "2305 tokens, 1153 on rank 0: the result of a single device" in done.stdout, done.stderr
    assert "slow reference" not in done.stderr


@pytest.mark.parametrize("cann", CANN_VERSIONS)
@pytest.mark.parametrize(
    ("name", "least"), [("torch_npu", 15), ("reference", len(BACKENDS["reference"].kernels))]
)
def test_check_passes(chip, cann, name, least, capsys):
    """PyPTO's rows are left to its own tests, since its interpreter takes minutes."""
    with compat.install(chip, device=True, cann=cann):
        register("_C_ascend")  # for DeepSeek-V4's operators
        status = main(["check", "--backend", name])
    output = capsys.readouterr().out
    assert status == 0, output
    assert len(re.findall(r"\(virtual npu\) +\| ok", output)) >= least, output
