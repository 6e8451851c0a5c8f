"""Hooks, adapters and offloading act on a patched DeepSeek-V4 as on the stock one."""

import copy

import pytest
import torch

from npu_ops.integrations.transformers import CompressedCache, patch
from npu_ops.integrations.transformers.v4 import attention

from support.models import assert_same_logits
from support.v4_models import PROMPTS, stock_v4

MASK = torch.ones_like(PROMPTS)
MASK[0, :7] = MASK[1, 33:36] = 0
REAL = MASK > 0
PARTS = [
    name.removeprefix("model.layers.")
    for name, _ in stock_v4().named_modules()
    if ".1.self_attn" in name or ".2.self_attn.compressor" in name
]


def in_chunks(model, sizes, cache=None):
    logits, first = [], 0
    for size in sizes:
        out = model(PROMPTS[:, first : first + size], MASK[:, : first + size], cache=cache)
        cache, first = out.cache, first + size
        logits.append(out.logits)
    return torch.cat(logits, 1)[REAL]


def edit(module, inputs, out):
    """Change every float, or drop a selection's best entry and repeat another."""
    first, *rest = out if isinstance(out, tuple) else [out]
    first = first.cos() if first.is_floating_point() else first[..., [-1, -1, 1]]
    return (first, *rest) if rest else first


@pytest.mark.parametrize("part", PARTS)
def test_a_hook_edits_what_it_edits_in_stock(monkeypatch, part):
    monkeypatch.setattr(attention, "_ITEMS_AT_ONCE", 1)
    model, results = stock_v4(), []
    plain, module = in_chunks(model, [61]), model.model.layers.get_submodule(part)
    module.register_forward_hook(edit)
    for _ in ("stock", "patched"):
        shapes = []

        def note(module, inputs, out, shapes=shapes):
            shapes.append((out[0] if isinstance(out, tuple) else out).shape)

        with module.register_forward_hook(note):
            results.append((in_chunks(model, [30, 1, 5, 25]), shapes))
        patch(model)
    (expected, stock_shapes), (actual, our_shapes) = results
    assert (expected - plain).abs().max() > 0.01
    assert_same_logits(actual, expected)
    assert our_shapes == stock_shapes


def test_a_selection_may_look_ahead():
    model = stock_v4()
    indexer = model.model.layers[1].self_attn.compressor.indexer
    indexer.register_forward_hook(lambda module, inputs, out: torch.full_like(out, 12))
    expected = in_chunks(model, [61])
    assert_same_logits(in_chunks(patch(model), [61]), expected)


@pytest.mark.parametrize("index_dtype", [None, torch.int8, torch.float4_e2m1fn_x2])
def test_a_hook_may_come_and_go_between_steps(index_dtype):
    """The stock compressor and the op then continue each other's state and entries."""
    # The stock scorer does not quantise its queries, so there every entry is selected.
    model = patch(stock_v4(index_topk=16 if index_dtype else 5), index_dtype=index_dtype)
    caches = [CompressedCache(model, page_size=4, max_rollback=2) for _ in range(2)]
    norms = [x for name, x in model.named_modules() if "compressor" in name and "norm" in name]
    for step, (first, end) in enumerate([(0, 3), (3, 30), (30, 31), (31, 34), (34, 61)]):
        inputs = PROMPTS[:, first:end], MASK[:, :end]
        expected = model(*inputs, cache=caches[0]).logits[REAL[:, first:end]]
        hooks = [norm.register_forward_hook(lambda *_: None) for norm in norms if step % 2]
        actual = model(*inputs, cache=caches[1]).logits[REAL[:, first:end]]
        for hook in hooks:
            hook.remove()
        assert_same_logits(actual, expected)
    for seq in range(2):
        ours, mixed = ({x: y for x, y in c.pool.read(seq).items() if ".1" in x} for c in caches)
        torch.testing.assert_close(mixed, ours, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("index_dtype", "error"),
    [(torch.int8, 0.01), (torch.float8_e4m3fn, 0.04), (torch.float4_e2m1fn_x2, 0.15)],
)
def test_a_hooked_scorer_gets_quantised_keys_decoded(index_dtype, error):
    model, keys = stock_v4(), []
    scorer = model.model.layers[1].self_attn.compressor.indexer.scorer
    scorer.register_forward_pre_hook(lambda module, inputs: keys.append(inputs[1][:, :15]))
    model(PROMPTS)
    patch(model, index_dtype=index_dtype)(PROMPTS)
    assert 0 < (keys[1] - keys[0]).norm() / keys[0].norm() < error


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora_on_every_projection(patched_first):
    peft = pytest.importorskip("peft")
    names = ["q_a_proj", "q_b_proj", "kv_proj", "weights_proj", "o_b_proj", "compressor.gate_proj"]
    config, models = peft.LoraConfig(target_modules=names, init_lora_weights=False), []
    for model in (stock_v4(), patch(stock_v4()) if patched_first else stock_v4()):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, copy.deepcopy(config)).eval())
    ours = models[1] if patched_first else patch(models[1])
    with torch.no_grad():
        assert_same_logits(in_chunks(ours, [30, 1, 30]), in_chunks(models[0], [61]))


def test_offloaded_weights():
    accelerate, model = pytest.importorskip("accelerate"), stock_v4()
    expected = in_chunks(model, [61])
    for layer in model.model.layers:
        accelerate.cpu_offload(layer.self_attn, execution_device=torch.device("cpu"))
    assert model.model.layers[1].self_attn.sinks.is_meta
    assert_same_logits(in_chunks(patch(model), [30, 1, 30]), expected)


def test_a_pass_that_stops_between_layers_adds_nothing():
    model = patch(stock_v4())
    expected, cache = model(PROMPTS).logits, CompressedCache(model, page_size=4, max_rollback=0)
    model(PROMPTS[:, :15], cache=cache)
    used = cache.pool.usage().used_bytes

    def ctrl_c(*_):
        raise KeyboardInterrupt

    with model.model.layers[2].register_forward_pre_hook(ctrl_c), pytest.raises(KeyboardInterrupt):
        model(PROMPTS[:, 15:].flip(1), cache=cache)
    cache.crop(0)
    assert cache.pool.usage().used_bytes == used
    assert_same_logits(model(PROMPTS[:, 15:], cache=cache).logits, expected[:, 15:])


@pytest.mark.full
def test_compiled():
    model = stock_v4()
    expected = in_chunks(model, [61])
    assert_same_logits(in_chunks(torch.compile(patch(model), backend="eager"), [60, 1]), expected)
