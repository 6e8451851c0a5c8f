"""A patched DeepSeek-V4 against the stock one."""

import copy
import io
import pickle
import random

import pytest
import torch
from transformers import DynamicCache

import npu_ops
from npu_ops import CacheFull, ParametersInvalid, PrefixStore
from npu_ops.integrations.transformers import CompressedCache, LatentCache, patch, unpatch
from npu_ops.integrations.transformers.v4 import attention

from support.models import assert_same_logits, generate, stock_model
from support.v4_models import CSA, HCA, PROMPTS, SLIDING, YARN, K, stock_v4

MXFP4 = torch.float4_e2m1fn_x2
QUANTISED = [torch.int8, torch.float8_e4m3fn, MXFP4]
SCALED_ROPE = {
    "main": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "compress": YARN | {"rope_theta": 1e3, "partial_rotary_factor": 0.25, "attention_factor": 1.3},
}
MASKS = {name: torch.ones_like(PROMPTS) for name in ("none", "left", "right", "holes", "all")}
MASKS["left"][0, :19] = MASKS["right"][1, 37:] = MASKS["all"][1, :55] = 0
MASKS["holes"][0, 20:27] = MASKS["holes"][1, :3] = MASKS["holes"][1, 30:58:3] = 0


@pytest.fixture(scope="module")
def stock():
    return stock_v4()


@pytest.fixture(scope="module")
def patched():
    return patch(stock_v4())


def in_chunks(model, cache, sizes, mask=None, ids=PROMPTS):
    logits, first = [], cache.get_seq_length()
    for size in sizes:
        known = None if mask is None else mask[:, : first + size]
        logits.append(model(ids[:, first : first + size], known, cache=cache).logits)
        first += size
    return torch.cat(logits, 1)


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"rope_parameters": None},
        {"rope_parameters": SCALED_ROPE},
        {"layer_types": [SLIDING]},
        {"layer_types": [HCA, CSA, CSA], "compress_rates": {CSA: 3, HCA: 128}},
        {"index_topk": 100, "sliding_window": 100},
    ],
    ids=["yarn", "plain rope", "scaled rope", "only sliding", "other ratios", "all selected"],
)
def test_the_logits_are_stocks(sizes):
    model, mask = stock_v4(**copy.deepcopy(sizes)), MASKS["holes"]
    expected, padded = model(PROMPTS).logits, model(PROMPTS, mask).logits
    patch(model)
    assert_same_logits(model(PROMPTS).logits, expected)
    assert_same_logits(model(PROMPTS, use_cache=False).logits, expected)
    assert_same_logits(model(PROMPTS, mask).logits[mask > 0], padded[mask > 0])
    assert torch.equal(unpatch(model)(PROMPTS).logits, expected)


@pytest.mark.parametrize("name", ["sinks", "compressor.position_bias", "indexer.position_bias"])
def test_the_comparison_sees_each_learned_bias(stock, name):
    model = patch(stock_v4())
    for full_name, parameter in model.named_parameters():
        if full_name.endswith(name):
            parameter.zero_()
    assert (model(PROMPTS).logits - stock(PROMPTS).logits).abs().max() > 0.01


@pytest.mark.full
def test_the_true_widths_window_and_ratios():
    sizes = {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128}
    sizes |= {"sliding_window": 128, "compress_rates": {CSA: 4, HCA: 128}, "index_topk": 32}
    model, ids = stock_v4(**sizes, initializer_range=0.1), torch.randint(1, 60, (1, 530))
    expected = model(ids).logits
    cache = CompressedCache(patch(model))
    assert_same_logits(in_chunks(model, cache, [3, 500, *[1] * 11, 16], ids=ids), expected)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("sizes", [[61], [1, 2, 30, 1, 1, 26], [22] + [3] * 13], ids=len)
def test_padding_chunks_and_pieces(stock, patched, monkeypatch, mask, sizes):
    monkeypatch.setattr(attention, "_ITEMS_AT_ONCE", 2 * 64 * 32 * 7)
    cache = CompressedCache(patched, page_size=4, max_rollback=1)
    actual, expected = in_chunks(patched, cache, sizes, mask), stock(PROMPTS, mask).logits
    assert_same_logits(actual[mask > 0], expected[mask > 0])
    assert cache.get_seq_length() == 61
    assert cache.pool.lengths([0, 1]).tolist() == mask.sum(1).tolist()


def test_a_long_prompt_goes_through_in_pieces_and_leaves_little(patched, monkeypatch):
    monkeypatch.setattr(attention, "_ITEMS_AT_ONCE", 64 * 32 * 100)
    attend, sizes, masks = npu_ops.compressed_attention, [], []

    def noted(query, *rest, **options):
        sizes.append(query.shape[1])
        return attend(query, *rest, **options)

    def note_mask(module, given, named):
        masks.extend(x.numel() for x in named["attention_mask"].values() if x is not None)

    monkeypatch.setattr(npu_ops, "compressed_attention", noted)
    ids, cache = torch.randint(1, 60, (1, 2000)), CompressedCache(patched, page_size=16)
    with patched.model.layers[1].register_forward_pre_hook(note_mask, with_kwargs=True):
        patched(ids, torch.ones_like(ids), cache=cache)
    assert sizes == [1600, 400] + [100] * 20 + [1600, 400]
    assert masks == [2001]
    for name in ("window.0", "state.1", "index_state.1", "state.2"):
        assert len(cache.pool.pages(name)) <= 11  # 128 tokens for rollback, and what they need


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 7},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=["greedy", "beams", "chunked prefill", "sampling"],
)
def test_the_same_tokens(stock, patched, options):
    ids, tokens = PROMPTS * MASKS["left"], []
    for model in (stock, patched):
        torch.manual_seed(1)
        tokens.append(generate(model, ids, **options))
    assert torch.equal(*tokens)


@pytest.mark.parametrize("drafts", ["assistant", "lookup"])
def test_assisted_decoding_rolls_back(stock, patched, monkeypatch, drafts):
    assistant, crop, removed = patch(stock_v4(seed=1)), CompressedCache.crop, []
    assistant.generation_config.assistant_confidence_threshold = 0
    monkeypatch.setattr(CompressedCache, "crop", lambda x, n: (removed.append(n), crop(x, n)))
    lookup = {"prompt_lookup_num_tokens": 6}
    options = lookup if drafts == "lookup" else {"assistant_model": assistant}
    assert torch.equal(generate(patched, PROMPTS[:1], **options), generate(stock, PROMPTS[:1]))
    assert min(removed) < -4


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_wrong_drafts_leave_no_trace(stock, patched, mask):
    rng, cache = random.Random(0), CompressedCache(patched, page_size=4, max_rollback=14)
    logits = []
    while (first := cache.get_seq_length()) < 61:
        end, wrong = min(61, first + rng.randint(1, 20)), rng.randint(0, 14)
        ids = torch.cat([PROMPTS[:, first:end], torch.randint(1, 60, (2, wrong))], 1)
        known = torch.cat([mask[:, :end], mask.new_ones(2, wrong)], 1)
        logits.append(patched(ids, known, cache=cache).logits[:, : end - first])
        cache.crop(-wrong)
    assert_same_logits(torch.cat(logits, 1)[mask > 0], stock(PROMPTS, mask).logits[mask > 0])


def test_rows_can_be_repeated_and_reordered(stock, patched):
    mask, cache, order = MASKS["holes"], CompressedCache(patched, page_size=4), [1, 0, 1]
    in_chunks(patched, cache, [33], mask)
    used = cache.pool.usage().used_bytes
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    assert cache.pool.usage().used_bytes == used
    cache.crop(-2)
    ids, mask = PROMPTS[order], mask[order]
    ids[2, 31:] = 7
    real, expected = mask[:, 31:] > 0, stock(ids, mask).logits[:, 31:]
    assert_same_logits(in_chunks(patched, cache, [1, 29], mask, ids)[real], expected[real])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_are_as_close_to_float32_as_stock_is(dtype):
    model = stock_v4(dtype=dtype)
    exact = copy.deepcopy(model).float()(PROMPTS).logits
    theirs = model(PROMPTS).logits
    ours = in_chunks(model, CompressedCache(patch(model)), [40, 1, 20])
    assert ours.dtype == dtype
    assert (ours - exact).abs().median() < 1.2 * (theirs - exact).abs().median()


def selection(model):
    chosen, indexer = [], model.model.layers[1].self_attn.compressor.indexer
    with indexer.register_forward_hook(lambda module, inputs, out: chosen.append(out)):
        logits = model(PROMPTS).logits
    return logits, chosen[0][:, 30:]


@pytest.mark.parametrize(
    ("index_dtype", "least", "row_bytes"),
    [(torch.int8, 0.97, 36), (torch.float8_e4m3fn, 0.92, 36), (MXFP4, 0.8, 17)],
)
def test_a_quantised_index_keeps_most_of_the_selection(stock, index_dtype, least, row_bytes):
    model, exact = patch(stock_v4(), index_dtype=index_dtype), selection(stock)[1]
    logits, chosen = selection(model)
    assert (chosen[..., None] == exact[..., None, :]).sum() / exact.numel() > least
    cache = CompressedCache(model, page_size=4)
    assert_same_logits(in_chunks(model, cache, [2, 40, 1, 1, 17]), logits)
    rows = cache.pool.read()
    assert rows["index_key.1"][0].nbytes + rows["index_scale.1"][0].nbytes == row_bytes


@pytest.mark.parametrize("index_dtype", QUANTISED)
def test_a_quantised_index_that_selects_everything_changes_nothing(index_dtype):
    model, mask = stock_v4(index_topk=16), MASKS["left"]
    expected = model(PROMPTS, mask).logits[mask > 0]
    patch(model, index_dtype=index_dtype)
    assert_same_logits(model(PROMPTS, mask).logits[mask > 0], expected)


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize("spilled", [False, True])
def test_a_copy_resumes(stock, patched, tmp_path, copied, spilled):
    room = {"memory_budget": 0, "spill_dir": tmp_path} if spilled else {}
    mask, cache = MASKS["left"], CompressedCache(patched, page_size=4, **room)
    in_chunks(patched, cache, [43], mask)
    assert (cache.pool.usage().memory_bytes == 0) == spilled
    for each in (copied(cache), cache):
        each.crop(-6)
        logits = in_chunks(patched, each, [24], mask)
        assert_same_logits(logits, stock(PROMPTS, mask).logits[:, 37:])


@pytest.mark.parametrize("index_dtype", [None, MXFP4])
def test_a_stored_prefix_resumes(tmp_path, index_dtype):
    model, ids = patch(stock_v4(), index_dtype=index_dtype), PROMPTS[:1]
    first, second = (CompressedCache(model, page_size=8) for _ in range(2))
    model(ids[:, :45], cache=first)
    assert PrefixStore(tmp_path, "v4").put(ids[0, :45], first) == 40
    assert PrefixStore(tmp_path, "v4").restore(ids[0, :-1], second) == 40
    assert torch.equal(generate(model, ids, cache=second), generate(model, ids))


def test_the_default_device_is_not_used(patched):
    mask, outs = MASKS["holes"], []
    for device in ("cpu", "meta"):
        cache = CompressedCache(patched, page_size=4, max_rollback=0)
        with torch.device(device):
            outs.append(in_chunks(patched, cache, [40, 1, 20], mask))
    assert torch.equal(*outs)


def test_a_patched_model_pickles(stock, patched):
    twin = pickle.loads(pickle.dumps(patched))
    assert isinstance((out := twin(PROMPTS)).cache, CompressedCache)  # noqa: RUF018
    assert_same_logits(out.logits, stock(PROMPTS).logits)


def test_what_does_not_fit_is_named_and_changes_nothing(stock, patched):
    mask = MASKS["left"]
    cache = CompressedCache(patched, page_size=4, max_rollback=3, memory_budget=200_000)
    in_chunks(patched, cache, [30], mask)
    before = [cache.pool.read(seq) for seq in range(2)]
    new, other = PROMPTS[:, 30:32], patch(stock_v4(compress_rates={CSA: 4, HCA: 6}))
    long = torch.ones(2, 3000, dtype=torch.int64)
    for call, message in [
        (lambda: cache.crop(-4), "tokens_to_remove: .* at most 3 tokens.*max_rollback is 3"),
        (lambda: cache.crop(2), "tokens_to_remove: expected 0 or a negative"),
        (lambda: patched(new, cache=cache), r"lengths \[30, 30\], like the batch"),
        (lambda: patched(new[:1], mask[:1, :32], cache=cache), "sequences 0 to 0"),
        (lambda: patched(new, mask[:, :31], cache=cache), r"attention_mask: .*\[2, 32\]"),
        (lambda: patched(new, torch.zeros(2, 1, 2, 32), cache=cache), "attention_mask"),
        (lambda: other(new, mask, cache=cache), "made for this model.*entries.2"),
        (lambda: patched(new, mask, cache=cache, output_attentions=True), "output_attentions"),
        (lambda: stock(new, mask, cache=cache), "one that `patch` has changed"),
        (lambda: patched(long, torch.cat([mask[:, :30], long], 1), cache=cache), "memory_budget"),
    ]:
        with pytest.raises((ParametersInvalid, CacheFull), match=message):
            call()
        assert cache.get_seq_length() == 30
        torch.testing.assert_close([cache.pool.read(x) for x in range(2)], before, rtol=0, atol=0)
    cache.crop(-3)
    assert_same_logits(in_chunks(patched, cache, [34], mask), stock(PROMPTS, mask).logits[:, 27:])
    cache.reset()
    assert_same_logits(in_chunks(patched, cache, [9]), stock(PROMPTS[:, :9]).logits)


def test_what_the_patch_cannot_do_is_refused(stock, patched):
    used = DynamicCache(config=stock.config)
    stock(PROMPTS[:, :4], cache=used)
    dynamic = {"rope_type": "dynamic", "factor": 2.0}
    packed = {"position_ids": torch.arange(61)[None] % 30, "use_cache": False}
    for call, message in [
        (lambda: patch(stock, index_dtype=torch.half), "index_dtype"),
        (lambda: patch(stock_model(), index_dtype=MXFP4), "index_dtype"),
        (lambda: patch(stock_v4(index_head_dim=24), index_dtype=MXFP4), "a multiple of 32"),
        (lambda: patch(stock_v4(rope_parameters=dynamic)), "the same at every length"),
        (lambda: CompressedCache(stock), "one that `patch` has changed"),
        (lambda: CompressedCache(patch(stock_model())), "needs a LatentCache"),
        (lambda: LatentCache(patched), "needs a CompressedCache"),
        (lambda: patched(PROMPTS, cache=used), "None or a CompressedCache"),
        (lambda: patched(PROMPTS, **packed), "packed sequences"),
    ]:
        with pytest.raises(ParametersInvalid, match=message):
            call()
    assert isinstance(stock(PROMPTS[:, :K]).cache, DynamicCache)


def test_backward_raises():
    logits = patch(stock_v4().requires_grad_())(PROMPTS).logits
    with pytest.raises(RuntimeError, match="unpatch the model"):
        logits.sum().backward()
