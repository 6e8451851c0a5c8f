"""A patched DeepSeek-V4 on the card, against the same on the CPU."""

import accelerate
import pytest
import torch

from npu_ops import compat
from npu_ops.integrations.transformers import CompressedCache, patch

from support.reference_calls import reference_ops_on_npu
from support.v4_models import CSA, HCA, PROMPTS, stock_v4

pytestmark = pytest.mark.full

# The vendor's operators take only the real model's sizes.
SIZES = {
    "head_dim": 512,
    "partial_rotary_factor": 0.125,
    "index_head_dim": 128,
    "index_topk": 512,
    "sliding_window": 128,
    "compress_rates": {CSA: 4, HCA: 128},
    "initializer_range": 0.05,
}


@torch.inference_mode()
def logits(model, ids, ends, **options):
    """Of the real tokens. Each call also has a draft token, which is rolled back."""
    ids, parts, cache = ids.to(model.device), [], CompressedCache(model, **options)
    for start, end in zip((0, *ends), ends, strict=False):
        out = model(ids[:, start : end + 1], ids[:, : end + 1] > 0, cache=cache)
        parts.append(out.logits[:, :-1])
        cache.crop(-1)
    return torch.cat(parts, 1).cpu().float()[ids.cpu()[:, : ends[-1]] > 0]


def errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize(("chip", "padding"), [("A3", 0), ("A3", 9)], indirect=["chip"])
def test_it_runs_on_the_vendors_operators(chip, padding):
    import custom_ops  # noqa: F401 (registers them)

    on_card, on_cpu = (
        patch(stock_v4(dtype=torch.bfloat16, **SIZES), index_dtype=torch.int8) for _ in "ab"
    )
    ids, ends = torch.randint(1, 60, (2, 401)), (11, 140, 398, 399, 400)
    ids[1, :padding] = 0
    with reference_ops_on_npu() as slow, compat.trace() as counts:
        actual = logits(on_card.to("npu"), ids, ends, max_rollback=1)
    assert errors(actual, logits(on_cpu, ids, ends)).max() < 4 * torch.finfo(torch.bfloat16).eps
    assert not slow
    ops = {site.op for site in counts.launches}
    assert {"custom::compressor", "custom::npu_sparse_attn_sharedkv"} <= ops


@pytest.mark.filterwarnings("ignore:.*slow reference")
def test_other_sizes_give_stocks_logits_on_two_cards():
    ids, ends, model = PROMPTS.clone(), (2, 40, 41, 60), stock_v4()
    ids[0, :5] = ids[1, 20:24] = 0
    expected = model(ids, ids > 0).logits[:, :60][ids[:, :60] > 0]
    places = {name: "npu:0" for name, _ in model.model.named_children() if name != "layers"}
    places |= {f"layers.{i}": f"npu:{int(i > 0)}" for i in range(3)}
    places = {f"model.{name}": place for name, place in places.items()} | {"lm_head": "npu:0"}
    accelerate.dispatch_model(patch(model), places)
    actual = logits(model, ids, ends, page_size=4, max_rollback=1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    tokens = model.generate(ids.npu(), attention_mask=ids.npu() > 0, max_new_tokens=3, num_beams=2)
    assert torch.equal(
        tokens.cpu(),
        stock_v4().generate(ids, attention_mask=ids > 0, max_new_tokens=3, num_beams=2),
    )
