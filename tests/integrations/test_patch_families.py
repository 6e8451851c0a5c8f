"""What only some families have. test_patch.py compares every family's logits and tokens."""

import pickle

import pytest
import torch
import transformers

from npu_ops import ParametersInvalid, PrefixStore
from npu_ops.integrations.transformers import LatentCache, patch, unpatch

from support.models import PROMPTS, assert_same_logits, generate, stock_model

NOISE = torch.randn(96, generator=torch.Generator().manual_seed(0))
IMAGES = {  # each becomes two tokens
    "dots": {"pixel_values": NOISE.view(8, 12), "image_grid_thw": torch.tensor([[1, 2, 4]])},
    "mistral": {"pixel_values": NOISE.view(1, 3, 4, 8), "image_sizes": torch.tensor([[4, 8]])},
}


@pytest.mark.parametrize("family", IMAGES)
@pytest.mark.parametrize("part", ["", "model", "model.language_model"])
def test_a_text_model_inside_its_multimodal_wrapper(family, part):
    model, ids = stock_model(family, multimodal=True), PROMPTS[:1].clone()
    ids[0, 3:5] = 60
    options = IMAGES[family] | {"return_dict_in_generate": True, "output_logits": True}
    expected = generate(model, ids, **options)
    patch(model.get_submodule(part))
    actual = generate(model, ids, **options)
    assert isinstance(actual.cache, LatentCache)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same_logits(actual.logits, expected.logits)
    assert type(unpatch(model)(PROMPTS).cache) is transformers.DynamicCache


@pytest.mark.parametrize("family", ["axk2", "hy", "dots", "mistral"])
def test_a_pickled_model_resumes_from_a_stored_prefix(tmp_path, family):
    model, store = patch(stock_model(family)), PrefixStore(tmp_path, family)
    store.put(PROMPTS[0], model(PROMPTS[:1], cache=LatentCache(model, page_size=4)).cache)
    twin = pickle.loads(pickle.dumps(model))
    cache = LatentCache(twin, page_size=4)
    assert store.restore(PROMPTS[0], cache) == 20
    expected = stock_model(family)(PROMPTS[:1]).logits[:, 20:]
    assert_same_logits(twin(PROMPTS[:1, 20:], cache=cache).logits, expected)


def test_shared_latents_are_cached_once():
    streams = patch(stock_model("mistral"))(PROMPTS).cache.pool.read()
    latents = {"latent.0", "rope.0", "latent.1"}
    assert set(streams) == latents | {"index_key.0", "index_key.1", "index_key.2"}


def test_a_layer_whose_arguments_have_another_order_takes_them_by_position():
    hidden, positions, outs = torch.randn(1, 12, 48), torch.arange(12)[None], []
    for model in (stock_model("mistral"), patch(stock_model("mistral"))):
        decoder = model.get_decoder()
        given = hidden, decoder.rotary_emb(hidden, positions), torch.arange(13)[None], {}, positions
        outs.append(decoder.layers[0].self_attn(*given)[0])
    assert_same_logits(*outs)


@pytest.mark.filterwarnings("ignore:npu_ops calls kv_b_proj")
@pytest.mark.parametrize("hooked", [False, True])
def test_a_sliding_layer_keeps_its_window_and_what_a_rollback_needs(hooked):
    model, ids = stock_model("dots"), PROMPTS.repeat(1, 3)
    if hooked:
        model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda *x: -x[-1])
    expected = model(ids).logits
    cache = LatentCache(patch(model), page_size=2, max_rollback=3)
    model(ids.flip(0)[:, :60], cache=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    assert (cache.pool.block_table([0, 1], "latent.1") >= 0).sum(1).tolist() == [5, 5]
    assert len(cache.pool.pages("latent.1")) < len(cache.pool.pages("latent.0")) / 2
    with pytest.raises(ParametersInvalid, match=r"tokens_to_remove: .* at most 3 tokens"):
        cache.crop(-4)
    cache.crop(-3)
    steps = [model(part, cache=cache).logits for part in ids[:, 57:].split([1, 1, 8, 1, 1], 1)]
    assert_same_logits(torch.cat(steps, 1), expected[:, 57:])


def test_a_sliding_layer_gets_no_mask_of_pairs():
    model, masks = patch(stock_model("dots")), []
    model.model.layers[1].register_forward_pre_hook(
        lambda layer, given, named: masks.append(named["attention_mask"]), with_kwargs=True
    )
    model(PROMPTS)
    assert [mask.shape for mask in masks] == [(2, 24)]


def test_sliding_layers_refuse_sequences_that_are_packed_by_position():
    with pytest.raises(ParametersInvalid, match="packed sequences"):
        patch(stock_model("dots"))(
            PROMPTS, position_ids=torch.arange(23)[None] % 9, use_cache=False
        )
