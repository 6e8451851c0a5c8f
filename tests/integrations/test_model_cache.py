import copy

import pytest
import torch
import transformers

from npu_ops import CacheFull, ParametersInvalid, PrefixStore
from npu_ops.integrations.transformers import ModelCache

from support.oracles import kv_cache as oracle

SIZES = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES),
    "sliding": transformers.MistralConfig(**SIZES, sliding_window=5),
    "gpt2": transformers.GPT2Config(
        vocab_size=50,
        n_embd=48,
        n_layer=2,
        n_head=4,
        initializer_range=0.3,
        bos_token_id=1,
        eos_token_id=None,
    ),
}
PROMPTS = torch.randint(1, 50, (2, 11), generator=torch.Generator().manual_seed(0))


def model_of(name="llama"):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval().requires_grad_(False)


def generate(model, ids, **options):
    return model.generate(
        ids, attention_mask=(ids > 0).long(), max_new_tokens=12, pad_token_id=0, **options
    )


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("how", ["left padded", "beams", "assisted", "chunked"])
def test_generate_gives_the_stock_tokens(tmp_path, name, how):
    model, ids = model_of(name), PROMPTS.clone()
    ids[1, :4] = 0
    options = {
        "beams": {"num_beams": 3},
        "assisted": {"prompt_lookup_num_tokens": 3},
        "chunked": {"prefill_chunk_size": 4},
    }.get(how, {})
    if how == "assisted":
        ids = ids[:1].repeat(1, 2)
    cache = ModelCache(model, page_size=4, memory_budget=5000, spill_dir=tmp_path)
    for _ in range(2):
        cache.reset()
        assert torch.equal(
            generate(model, ids, cache=cache, **options), generate(model, ids, **options)
        )
        assert cache.pool.usage().disk_bytes > 0


def test_attention_sees_the_decoded_history():
    cache = ModelCache(model_of(), key_mode="int8", value_mode="tq4", page_size=4)
    states = torch.randn(3, 2, 7, 12)
    for some in states.split([5, 2], 2):
        for layer in range(2):
            key, value = cache.update(some, -some, layer)
    for row, given in enumerate(states.transpose(1, 2)):
        assert torch.equal(key[row].transpose(0, 1), oracle.through(given, "int8")[1])
        assert torch.equal(value[row].transpose(0, 1), oracle.through(-given, "tq4")[1])


def test_a_prompt_is_reused_by_a_store_a_copy_and_a_larger_batch(tmp_path):
    model, store = model_of(), PrefixStore(tmp_path, "tiny")
    expected = generate(model, PROMPTS[:1], cache=(first := ModelCache(model, page_size=4)))
    store.put(PROMPTS[0], first)
    resumed = ModelCache(model, page_size=4)
    assert store.restore(PROMPTS[0], resumed) == 8

    twin, used = copy.deepcopy(resumed), resumed.pool.usage().used_bytes
    assert torch.equal(generate(model, PROMPTS[:1], cache=resumed), expected)
    twin.batch_repeat_interleave(3)
    assert (twin.batch_size, twin.pool.usage().used_bytes) == (3, used)
    assert torch.equal(generate(model, PROMPTS[[0, 0, 0]], cache=twin), expected[[0, 0, 0]])


def test_a_failed_pass_is_undone():
    model = model_of()
    cache = ModelCache(model, key_mode="int8", page_size=4, memory_budget=5 * 4 * 272)
    model(PROMPTS[:, :4], cache=cache)
    expected = model(PROMPTS[:, 4:6], cache=copy.deepcopy(cache)).logits
    good = torch.ones(2, 2, 1, 12)

    with pytest.raises(CacheFull):  # the first row fits
        model(PROMPTS[:, 4:], cache=cache)
    with pytest.raises(ParametersInvalid, match="sequences 0 to 0 of equal length"):
        model(PROMPTS[:1, 4:5], cache=cache)
    cache.update(good, good, 0)
    with pytest.raises(ParametersInvalid, match="finite"):
        cache.update(good * torch.nan, good, 1)
    cache.update(good, good, 0)
    with pytest.raises(ParametersInvalid, match="stopped part way"):
        model(PROMPTS[:, 4:6], cache=cache)
    assert torch.equal(model(PROMPTS[:, 4:6], cache=cache).logits, expected)


def tiny(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


SMALL = {"vocab_size": 50, "hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gemma4_text", {"num_hidden_layers": 6, "hidden_size_per_layer_input": 0}),
        ("falcon", {}),
        ("gpt_neox_japanese", {}),
    ],
)
def test_models_whose_configs_do_not_give_their_shapes(kind, sizes):
    model = tiny(kind, **SMALL | {"intermediate_size": 32} | sizes)
    assert torch.equal(generate(model, PROMPTS, cache=ModelCache(model)), generate(model, PROMPTS))


def test_a_model_that_needs_other_inputs_is_described_by_its_config():
    model = model_of()
    with model.register_forward_pre_hook(lambda module, given: given[0]):
        cache = ModelCache(model)
    assert torch.equal(generate(model, PROMPTS, cache=cache), generate(model, PROMPTS))


def test_unsupported_models():
    with torch.device("meta"):
        latent, mamba = (tiny(kind, num_hidden_layers=1) for kind in ("deepseek_v3", "mamba"))
    uncached = tiny("openai-gpt", **SMALL)
    for model in (latent, mamba, uncached, latent.config):
        with pytest.raises(ParametersInvalid, match="model: expected a"):
            ModelCache(model)
