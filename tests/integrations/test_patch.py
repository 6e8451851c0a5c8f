import copy
import itertools

import pytest
import torch
import transformers

import npu_ops
from npu_ops import ParametersInvalid, PrefixStore, dispatch
from npu_ops.backends.cpu.extension import USABLE_ISAS
from npu_ops.bench import patched as bench
from npu_ops.bench import plain_layer
from npu_ops.integrations.transformers import LatentCache, absorbed, attention, patch, unpatch

from support.models import CONFIGS, PROMPTS, K, assert_same_logits, generate, stock_model

each_family = pytest.mark.parametrize("family", CONFIGS)
# The quick tier has each family's logits in test_steps_after_a_rollback_give_the_stock_logits.
OTHERS = [pytest.param(x, marks=pytest.mark.full) for x in list(CONFIGS)[2:]]
each_family_in_full = pytest.mark.parametrize("family", [*list(CONFIGS)[:2], *OTHERS])


def pair(family="deepseek", **options):
    return stock_model(family), patch(stock_model(family), **options)


@pytest.fixture
def selections(monkeypatch):
    """Every layer's selection, as sparse_attention gets it."""
    seen, real = [], npu_ops.sparse_attention

    def recorded(query, key, value, indices, *rest, **options):
        seen.append(indices[:, :, 0])
        return real(query, key, value, indices, *rest, **options)

    monkeypatch.setattr(npu_ops, "sparse_attention", recorded)
    return seen


@each_family_in_full
@pytest.mark.parametrize(
    "padding", [[], [0, 1, 2], [21, 22], [0, 5, 6, 20], list(range(23))], ids=str
)
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("backend_on_best_isa", ["reference", USABLE_ISAS[0]], indirect=True)
def test_logits_are_the_stock_models(backend_on_best_isa, family, padding, use_cache):
    mask = torch.ones_like(PROMPTS)
    mask[1, padding] = 0
    expected, actual = (x(PROMPTS, attention_mask=mask, use_cache=use_cache) for x in pair(family))
    assert_same_logits(actual.logits[mask > 0], expected.logits[mask > 0])
    assert actual.logits.isfinite().all()
    assert isinstance(actual.cache, LatentCache) == use_cache


@each_family
@pytest.mark.parametrize("padding", [[0, 1], [0, 7]], ids=str)
def test_a_prompt_in_pieces_gives_the_same_logits(monkeypatch, selections, family, padding):
    monkeypatch.setattr(attention, "_ITEMS_AT_ONCE", 2 * 5 * 4 * 32)
    mask = torch.ones_like(PROMPTS)
    mask[0, padding] = 0
    expected, actual = (x(PROMPTS, attention_mask=mask).logits[mask > 0] for x in pair(family))
    assert_same_logits(actual, expected)
    assert [each.shape[1] for each in selections[:5]] == [5, 5, 5, 5, 3]
    assert max(each.shape[1] for each in selections) < 23


@each_family_in_full
@pytest.mark.parametrize(
    "how", ["left padded", "holed", "beams", "assisted", "lookup", "chunked", "uncached"]
)
def test_generate_gives_the_stock_tokens(family, how):
    (stock, ours), ids = pair(family), PROMPTS.clone()
    ids[1, slice(9, 14) if how == "holed" else slice(4)] = 0
    if how in ("assisted", "lookup"):
        ids = ids[:1].repeat(1, 2)
    options = {
        "beams": {"num_beams": 3},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "chunked": {"prefill_chunk_size": 6},
        "uncached": {"use_cache": False},
    }.get(how, {})
    helper = {"assistant_model": patch(stock_model(family, 1))} if how == "assisted" else {}
    # Drafts must change no token. They do in the stock model, if its layers share latents.
    expected = generate(stock, ids, **{} if how == "lookup" else options)
    assert torch.equal(generate(ours, ids, **options, **helper), expected)


@each_family
def test_steps_after_a_rollback_give_the_stock_logits(family):
    (stock, ours), mask = pair(family), torch.ones_like(PROMPTS)
    mask[1, :3] = 0
    cache = LatentCache(ours, page_size=4)
    ours(torch.cat([PROMPTS[:, :10], PROMPTS[:, :13]], 1), attention_mask=mask, cache=cache)
    cache.crop(-13)
    steps = [
        ours(PROMPTS[:, start:end], attention_mask=mask[:, :end], cache=cache).logits
        for start, end in itertools.pairwise([10, 11, 12, 13, 15, 22, 23])
    ]
    assert_same_logits(torch.cat(steps, 1), stock(PROMPTS, attention_mask=mask).logits[:, 10:])


def test_a_cropped_cache_selects_as_one_pass_does(selections):
    model, ids = patch(stock_model()), PROMPTS[:1]
    cache = model(ids[:, :20]).cache
    model(ids[:, 20:23], cache=cache)
    cache.crop(-2)
    stepped = model(ids[:, :1], cache=cache).logits
    whole = model(torch.cat([ids[:, :21], ids[:, :1]], 1)).logits
    assert_same_logits(stepped, whole[:, -1:])
    for step, all_at_once in zip(selections[-6:-3], selections[-3:], strict=True):
        assert torch.equal(step, all_at_once[:, -1:])


def test_a_shared_layer_uses_the_selection_before_it(selections):
    model = patch(stock_model("glm"))
    sparse = model(PROMPTS)
    first, shared, last = selections
    assert torch.equal(shared, first)
    assert not torch.equal(last, first)
    assert sparse.cache.pool.bytes_per_token == 4 * (3 * 48 + 2 * 32)
    for layer in (0, 2):
        model.model.layers[layer].self_attn.indexer.index_topk = 99
    assert (model(PROMPTS).logits - sparse.logits).abs().max() > 0.1


@each_family
@pytest.mark.parametrize(
    ("dtype", "least"), [(torch.int8, 0.98), (torch.float8_e4m3fn, 0.94)], ids=str
)
def test_a_quantised_index_selects_nearly_the_same(selections, family, dtype, least):
    for index_dtype in (None, dtype):
        cache = patch(stock_model(family), index_dtype=index_dtype)(PROMPTS).cache
    exact, quantised = selections[0][:, K:], selections[len(cache.layers)][:, K:]
    assert (exact[..., None] == quantised[..., None, :]).any(-1).float().mean() >= least
    assert cache.pool.pages("index_key.0").dtype == dtype


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"], ids=str)
def test_half_precision_is_as_close_to_float32_as_stock_is(family, dtype):
    stock, ours = pair(family)
    exact = stock(PROMPTS[:, :K]).logits
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        logits = [
            (x if dtype == "autocast" else x.to(dtype))(PROMPTS[:, :K]).logits
            for x in (stock, ours)
        ]
    errors = [(each - exact).square().mean() for each in logits]
    assert 0 < errors[1] < 3 * errors[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("batch", [(1, 1), (2, 3), (3, 5)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_each_form_of_the_absorbed_products_rounds_once(dtype, batch, transposed):
    up, query, mixed = (
        torch.randn(shape).to(dtype) for shape in [(3, 50, 24), (*batch, 3, 47), (*batch, 3, 24)]
    )
    up, query = up.mT.contiguous().mT if transposed else up, query[..., :40]
    for actual, x, matrices in [
        (absorbed.to_latent(query, up), query, up[:, :40]),
        (absorbed.from_latent(mixed, up, 10), mixed, up[:, 40:].mT),
    ]:
        expected = torch.einsum("bthm,hmn->bthn", x.double(), matrices.double())
        torch.testing.assert_close(
            actual, expected.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-4
        )


def test_a_decode_step_repeats_the_launches_of_the_one_before(monkeypatch):
    """Checking and preparing an op's call again would cost more than a short kernel."""
    model, prepared = patch(stock_model("hy").requires_grad_(), index_dtype=torch.int8), []
    cache = model(PROMPTS[:, :1], cache=model(PROMPTS).cache).cache
    real = dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *x: prepared.append(x[0]) or real(*x))
    model(PROMPTS[:, :1], cache=cache)
    assert not prepared


def test_the_cache_spills_forks_and_is_restored_from_a_store(tmp_path):
    (stock, ours), store = pair("glm"), PrefixStore(tmp_path, "tiny")
    expected = generate(stock, PROMPTS[:1])
    first = LatentCache(ours, page_size=4, memory_budget=5000, spill_dir=tmp_path)
    assert torch.equal(generate(ours, PROMPTS[:1], cache=first), expected)
    assert first.pool.usage().disk_bytes > 0
    store.put(PROMPTS[0], first)

    resumed = LatentCache(ours, page_size=4)
    assert store.restore(PROMPTS[0], resumed) == 20
    resumed.batch_repeat_interleave(2)
    assert torch.equal(generate(ours, PROMPTS[[0, 0]], cache=resumed), expected[[0, 0]])


def test_a_projection_of_another_kind_is_asked_for_its_matrix():
    stock, ours = pair()
    for layer in (*stock.model.layers, *ours.model.layers):
        module = layer.self_attn
        module.kv_b_proj = torch.nn.Sequential(
            module.kv_a_proj_with_mqa.__class__(32, 32, False), module.kv_b_proj
        )
        module.kv_b_proj[0].requires_grad_(False).weight.copy_(torch.eye(32).roll(1, 0))
    assert_same_logits(ours(PROMPTS).logits, stock(PROMPTS).logits)


def test_unpatch_restores_the_stock_model_and_leaves_copies_alone():
    stock, ours = pair(index_dtype=torch.int8)
    twin = copy.deepcopy(patch(ours))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert unpatch(unpatch(ours)) is ours
    assert torch.equal(ours(PROMPTS).logits, stock(PROMPTS).logits)
    assert (
        type(generate(ours, PROMPTS, return_dict_in_generate=True).cache)
        is transformers.DynamicCache
    )
    ours.model.layers[0].self_attn.o_proj.weight.zero_()
    kept = twin(PROMPTS)
    assert isinstance(kept.cache, LatentCache)
    assert_same_logits(kept.logits, stock(PROMPTS).logits)
    assert type(unpatch(twin)(PROMPTS).cache) is transformers.DynamicCache


def test_a_base_model_takes_its_arguments_by_position():
    stock, ours = stock_model().model, patch(stock_model().model)
    cache = LatentCache(ours)
    assert_same_logits(ours(PROMPTS, None, None, cache)[0], stock(PROMPTS)[0])
    assert cache.get_seq_length() == 23


def test_training_is_refused_and_not_silently_wrong():
    loss = patch(stock_model()).requires_grad_()(PROMPTS, labels=PROMPTS).loss
    with pytest.raises(RuntimeError, match="unpatch the model to train it"):
        loss.backward()


def test_what_cannot_work_is_named():
    stock, ours = pair()
    llama = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=8, hidden_size=32, num_hidden_layers=0)
    )
    wrapped, cut = stock_model(), torch.tensor([0, 5, 23]).int()
    wrapped.model.layers[1].self_attn.forward = print
    for call, message in [
        (
            lambda: patch(llama),
            "axk2, deepseek_v32, .* or mistral_large4, got LlamaModel, of type 'llama'",
        ),
        (lambda: patch(torch.nn.Linear(1, 1)), "a transformers model, got Linear"),
        (lambda: patch(stock, index_dtype=torch.half), "index_dtype: expected"),
        (lambda: patch(wrapped), "another library has wrapped"),
        (lambda: LatentCache(stock), "one that `patch` has changed"),
        (lambda: stock(PROMPTS, cache=LatentCache(ours)), "got a stock one"),
        (lambda: ours(PROMPTS, cache=stock(PROMPTS).cache), "LatentCache.*got DynamicCache"),
        (lambda: generate(ours, PROMPTS, cache_implementation="static"), "got StaticCache"),
        (lambda: ours(PROMPTS[:1], cu_seq_lens_q=cut), "packed sequences"),
        (lambda: patch(stock_model().double())(PROMPTS), "model: expected dtype"),
    ]:
        with pytest.raises(ParametersInvalid, match=message):
            call()


def test_quantised_index_keys_take_the_hadamard_transform():
    """It spreads an outlier channel, which would otherwise take all of a key's precision."""
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
    exact, stored = (
        patch(stock_model(), index_dtype=dtype)(PROMPTS).cache.pool.read()
        for dtype in (None, torch.int8)
    )
    scale = stored["index_scale.0"][..., None]
    error = stored["index_key.0"] * scale - exact["index_key.0"] @ signs / 32**0.5
    assert (error.abs() <= 0.501 * scale).all()


@torch.no_grad()
@pytest.mark.parametrize("product", [None, torch.float32, torch.int8], ids=str)
def test_the_benchmarks_baseline_is_the_stock_step(product):
    model = bench.one_layer(hidden_size=32, q_lora_rank=16, index_topk=K)
    history = bench.random_history(21, None if product is None else torch.int8)
    module, (hidden, rope, mask) = model.layers[0].self_attn, bench.inputs_at(model, 20, 1)
    expected = module(hidden, rope, mask, cache=bench.stock_cache(model, history))[0]
    actual = plain_layer.step(module, hidden, rope, history, product or torch.float32, 6)
    torch.testing.assert_close(actual, expected)
