"""A patched model and a ModelCache on the card, against the same on the CPU."""

import copy

import accelerate
import pytest
import torch
import torch_npu
import transformers

from npu_ops import compat
from npu_ops.backends.torch_npu import vendor
from npu_ops.backends.torch_npu.indexer import scores
from npu_ops.integrations.transformers import LatentCache, ModelCache, indexer, latents, patch

from support import models
from support.reference_calls import reference_ops_on_npu

pytestmark = pytest.mark.full

# The vendor's operators take only the real model's widths.
SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
FUSED = {"npu::npu_rms_norm", "npu::npu_rotary_mul", "npu::npu_kv_rmsnorm_rope_cache"}
PADDING = {"none": slice(0), "left": slice(5), "holes": slice(3, 6)}


def stock_model(family="deepseek", **sizes):
    return models.stock_model(family, **SIZES | {"initializer_range": 0.05} | sizes).bfloat16()


def prompts(padding):
    ids = models.PROMPTS.clone()
    ids[1, PADDING[padding]] = 0
    return ids


@torch.inference_mode()
def logits(model, ids, ends=(11, 21, 22, 23), cache=None):
    """Of the real tokens: two chunks of prefill, and then two decode steps."""
    ids, parts = ids.to(model.device), []
    mask, cache = (ids > 0).long(), LatentCache(model, page_size=16) if cache is None else cache
    for start, end in zip((0, *ends), ends, strict=False):
        parts.append(model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache).logits)
    return torch.cat(parts, 1).cpu().float()[ids.cpu() > 0]


@pytest.fixture
def assert_same_on_both(monkeypatch):
    """A near tie may swap one of a token's 8 keys, which would hide a small error everywhere else.

    So the CPU checks the card's selections against its own, and then goes on with the card's.
    """

    def select(*arguments):
        own = real(*arguments)
        if own.is_npu:
            selections.append(own.cpu())
            return own
        theirs = selections.pop(0)
        assert torch.equal((own >= 0).sum(-1), (theirs >= 0).sum(-1))
        shared.append((own[..., None] == theirs[..., None, :]).any(-1)[own >= 0])
        return theirs

    def check(on_card, on_cpu, ids, **options):
        actual, expected = logits(on_card, ids, **options), logits(on_cpu, ids)
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 2 * torch.finfo(torch.bfloat16).eps, errors
        assert torch.cat(shared).float().mean() > 0.97

    selections, shared, real = [], [], indexer.select
    monkeypatch.setattr(indexer, "select", select)
    return check


def ops_in(counts):
    return {site.op for site in counts.launches}


@pytest.mark.parametrize(
    ("family", "index_dtype", "padding"),
    [
        ("deepseek", torch.int8, "left"),
        ("deepseek", torch.int8, "none"),
        ("deepseek", torch.float8_e4m3fn, "left"),
        ("glm", None, "holes"),
        ("axk2", torch.int8, "none"),
        ("hy", torch.int8, "left"),
    ],
    ids=str,
)
def test_a_patched_model_gives_the_cpus_logits(
    chip, family, index_dtype, padding, assert_same_on_both
):
    on_card, on_cpu = (patch(stock_model(family), index_dtype=index_dtype) for _ in "ab")
    with reference_ops_on_npu() as slow, compat.trace() as counts:
        assert_same_on_both(on_card.to("npu"), on_cpu, prompts(padding))
    assert not slow
    assert not counts.strided_copies
    assert counts.ai_cpu_ops.total() <= 4, counts  # transformers sums each pass's mask in int64
    assert ops_in(counts) >= FUSED


def test_its_layers_may_be_on_two_cards(chip, tmp_path, assert_same_on_both):
    stock_model().save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), "npu:0")
    places |= dict.fromkeys(("model.layers.1", "model.layers.2", "model.norm", "lm_head"), "npu:1")
    on_cpu, split = (
        patch(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=each),
            index_dtype=torch.int8,
        )
        for each in (None, places)
    )
    cache = LatentCache(split, page_size=16)
    with reference_ops_on_npu() as slow, compat.trace() as counts:
        assert_same_on_both(split, on_cpu, prompts("left"), cache=cache)
        ids = prompts("left").npu()
        assert split.generate(ids, attention_mask=ids > 0, max_new_tokens=2).shape == (2, 25)
    assert not slow
    assert ops_in(counts) >= FUSED
    assert [cache.pool.pages(f"latent.{i}").device.index for i in range(3)] == [0, 1, 1]


def test_sliding_layers_give_the_cpus_logits(assert_same_on_both):
    on_card, on_cpu = (patch(stock_model("dots"), index_dtype=torch.int8) for _ in "ab")
    with pytest.warns(UserWarning, match="slow reference"):  # the vendor takes one latent width
        assert_same_on_both(on_card.to("npu"), on_cpu, prompts("holes"))


def test_latents_may_be_shared_between_two_cards(assert_same_on_both):
    split, on_cpu = (patch(stock_model("mistral"), index_dtype=torch.int8) for _ in "ab")
    leaves = [name for name, module in split.named_modules() if not list(module.children())]
    places = {name: "npu:0" for name in leaves if "language_model.layers" not in name}
    places |= {f"model.language_model.layers.{i}": f"npu:{int(i > 1)}" for i in range(5)}
    accelerate.dispatch_model(split, places)
    with reference_ops_on_npu() as slow:
        assert_same_on_both(split, on_cpu, prompts("left"))
    assert not slow


@pytest.mark.parametrize("obstacle", ["a hook", "a missing operator", "a forced back end"])
def test_the_norms_and_ropes_can_still_run_in_torch(
    obstacle, monkeypatch, recwarn, assert_same_on_both
):
    on_card, on_cpu = (patch(stock_model(num_hidden_layers=1)) for _ in "ab")
    if obstacle == "a hook":
        for model in (on_card, on_cpu):
            model.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(lambda *x: -x[2])
    elif obstacle == "a forced back end":
        monkeypatch.setenv("NPU_OPS_BACKEND", "reference")
    elif obstacle == "a missing operator":

        def missing(*arguments, **options):
            raise RuntimeError("aclnnKvRmsNormRopeCacheGetWorkspaceSize not in libopapi.so")

        monkeypatch.setattr(torch_npu, "npu_kv_rmsnorm_rope_cache", missing)
        monkeypatch.setattr(vendor, "_lacking", {})
        latents._warn.cache_clear()
    with compat.trace() as counts:
        assert_same_on_both(on_card.to("npu"), on_cpu, prompts("none"))
    assert "npu::npu_kv_rmsnorm_rope_cache" not in ops_in(counts)
    assert len(recwarn) == (obstacle == "a missing operator")


@pytest.mark.parametrize(("padding", "count"), [("none", 73), ("left", 110)])
@torch.inference_mode()
def test_a_patched_layers_launches(chip, padding, count):
    """docs/reference/ascend.md compares the first count with vllm-ascend's."""
    model = patch(stock_model(num_hidden_layers=2), index_dtype=torch.int8).to("npu")
    layer, totals = model.model.layers[1].self_attn, []
    forward = layer.forward

    def traced(*arguments, **options):
        with compat.trace() as counts:
            result = forward(*arguments, **options)
        assert not counts.synchronisations
        totals.append(counts.launches.total())
        return result

    layer.forward = traced
    longer = torch.cat([prompts(padding), prompts("none")], 1).repeat(3, 1)
    for ids in (prompts(padding), longer):
        logits(model, ids, ends=(ids.shape[1] - 1, ids.shape[1]))
    assert totals[1] == totals[3] == count


@pytest.mark.parametrize("padding", ["none", "left"])
@torch.inference_mode()
def test_a_chunk_of_prefill_needs_no_score_for_each_pair(padding, monkeypatch):
    monkeypatch.setattr(scores, "_FLOATS_AT_ONCE", 1 << 19)
    model = patch(stock_model(num_hidden_layers=1), index_dtype=torch.int8).to("npu")
    ids, chunk = prompts("none").repeat(1, 45)[:, :1024].npu(), 256
    mask, cache, rises = torch.ones_like(ids), LatentCache(model), []
    mask[1, PADDING[padding]] = 0
    with reference_ops_on_npu() as slow:
        for end in range(chunk, 1025, chunk):
            torch.npu.reset_peak_memory_stats()
            model(ids[:, end - chunk : end], attention_mask=mask[:, :end], cache=cache)
            rises.append(torch.npu.max_memory_allocated() - torch.npu.memory_allocated())
    assert not slow
    assert rises[-1] < 1.25 * rises[0]


@pytest.mark.parametrize("mode", ["none", "int8", "tq4", "tq3"])
def test_a_model_cache_gives_the_cpus_logits(chip, mode):
    on_cpu = models.decoder()
    actual, expected = (
        logits(x, prompts("left"), cache=ModelCache(x, key_mode=mode, value_mode=mode, page_size=8))
        for x in (copy.deepcopy(on_cpu).to("npu"), on_cpu)
    )
    models.assert_same_logits(actual, expected)
