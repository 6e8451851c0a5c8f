"""Unedited vllm-ascend on the virtual NPU, against float32 transformers."""

import functools
import importlib
import ipaddress
from pathlib import Path

import pytest

pytestmark = pytest.mark.vllm

EXAMPLE = Path(__file__).parents[2] / "examples" / "vllm_ci"


@pytest.fixture(scope="module")
def errors_of(tmp_path_factory):
    """Runs a mode, and returns each prompt's error. A family has one model and one oracle."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        checkpoints, oracle, runs = map(importlib.import_module, ["checkpoints", "oracle", "runs"])

    @functools.cache
    def model_of(family):
        model = checkpoints.save(family, tmp_path_factory.mktemp("model"))
        return model, oracle.Oracle(model)

    def errors_of(mode):
        model, transformers = model_of(runs.MODES[mode].family)
        result = runs.run(runs.MODES[mode], model, tmp_path_factory.mktemp(mode))
        errors = transformers.errors(runs.PROMPTS, result.answers)
        gibibytes = result.peak_bytes / 2**30
        print(
            f"{mode}: {[round(x, 3) for x in errors]}, {result.seconds:.0f} s, {gibibytes:.1f} GiB"
        )

        assert [len(tokens) for tokens, _ in result.answers] == [runs.STEPS] * len(runs.PROMPTS)
        assert "Chunked prefill is enabled with max_num_batched_tokens=1024" in result.log
        assert 0 < gibibytes < 4
        assert result.addresses
        for address in result.addresses:
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
        return {len(prompt): error for prompt, error in zip(runs.PROMPTS, errors, strict=True)}

    return errors_of


@pytest.mark.parametrize("mode", ["bfloat16", "int8-caches", "w8a8", "tensor-parallel", "v4"])
def test_it_agrees_with_transformers(errors_of, mode):
    assert all(error < 0.04 for error in errors_of(mode).values())


@pytest.mark.parametrize(("mode", "least"), [("broken-indexer", 0.2), ("v4-broken-indexer", 0.1)])
def test_a_broken_indexer_spoils_the_prompt_that_has_more_keys_than_it_keeps(
    errors_of, mode, least
):
    for length, error in errors_of(mode).items():
        assert error > least if length > 2048 else error < 0.04
