"""Hooks, adapters, quantisation, offloading and wrappers give the unpatched model's logits."""

import copy
import gc
import warnings
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from compressed_tensors import offload, quantization

from npu_ops import ParametersInvalid
from npu_ops.integrations.transformers import LatentCache, ModelCache, attention, patch, unpatch

from support.models import PROMPTS, assert_same_logits, generate, stock_model

MASK = torch.ones_like(PROMPTS).index_put((torch.tensor(1), torch.tensor([0, 1])), torch.tensor(0))
each_family = pytest.mark.parametrize("family", ["deepseek", "glm"])


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(attention, "_ITEMS_AT_ONCE", 2 * 5 * 4 * 32)
    attention._warn_of_expansion.cache_clear()
    with torch.no_grad():
        yield


def logits(model, **options):
    """Of a padded prompt, and then of a step from its cache."""
    prompt = model(input_ids=PROMPTS[:, :-1], attention_mask=MASK[:, :-1], **options)
    step = model(input_ids=PROMPTS[:, -1:], attention_mask=MASK, cache=prompt.cache, **options)
    return torch.cat([prompt[0], step[0]], 1)[MASK > 0]


def assert_patch_changes_nothing(model, slower=False, **options):
    expected = logits(model, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert patch(model) is model
        assert_same_logits(logits(model, **options), expected)
    assert sum("which is slower" in str(each.message) for each in caught) == slower
    assert isinstance(model(input_ids=PROMPTS, **options).cache, LatentCache)
    assert torch.equal(logits(unpatch(model), **options), expected)


def by_place(tensor):
    """It depends on the whole call's shape, so a prompt must not go through in pieces."""
    return tensor * (1 + torch.arange(tensor.shape[-2])[:, None] / 20) + 0.1


PARTS = [name for name, _ in stock_model().model.layers[0].self_attn.named_modules() if name]


@pytest.mark.parametrize("part", [name for name in PARTS if name != "indexer"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_on_any_part(part, when):
    model = stock_model("glm" if when == "before" else "deepseek")
    unhooked, module = logits(model), model.model.layers[0].self_attn.get_submodule(part)
    if when == "before":
        module.register_forward_pre_hook(lambda module, given: by_place(given[0]).flip(-1))
    else:
        module.register_forward_hook(lambda module, given, out: by_place(out).flip(-1))
    assert (logits(model) - unhooked).abs().max() > 0.01
    assert_patch_changes_nothing(model, slower=part == "kv_b_proj")


@pytest.mark.parametrize(
    ("family", "layer"), [("axk2", 0), ("hy", 0), ("dots", 0), ("dots", 1), ("mistral", 1)]
)
@pytest.mark.parametrize("slower", [False, True])
def test_hooks_on_every_part_of_another_family(family, layer, slower):
    model = stock_model(family)
    for name, module in model.get_decoder().layers[layer].self_attn.named_modules():
        if name == "indexer":
            module.register_forward_hook(lambda module, given, out: out[..., :5])
        elif name and (slower or name != "kv_b_proj"):
            module.register_forward_hook(lambda module, given, out: by_place(out).flip(-1) / 2)
    assert_patch_changes_nothing(model, slower)


EDITS = {
    "the best half": lambda chosen: chosen[..., :4],
    "repeats": lambda chosen: torch.cat([chosen, chosen[..., :2]], -1),
    "a look ahead": lambda chosen: torch.cat([chosen, chosen[..., :1] * 0 + 20], -1).long(),
}


@each_family
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_hook_that_edits_the_selection(family, edit):
    model = stock_model(family)
    model.model.layers[0].self_attn.indexer.register_forward_hook(lambda *given: edit(given[-1]))
    assert_patch_changes_nothing(model)


def test_hooks_added_after_patching_run_once_and_see_the_stock_arguments():
    seen = []
    for model in (stock_model(), patch(stock_model())):
        seen.append({})
        for name, module in model.model.layers[1].self_attn.named_modules():

            def note(module, given, named, out, name=name):
                seen[-1].setdefault(name, []).append(([x.shape for x in given], sorted(named)))

            module.register_forward_hook(note, with_kwargs=True)
        with warnings.catch_warnings(action="ignore"):
            model(PROMPTS)
    assert seen[0] == seen[1]


def test_a_hook_on_the_norm_of_a_quantised_index():
    model = patch(stock_model(), index_dtype=torch.int8)
    expected = model(PROMPTS).cache.pool.read()
    model.model.layers[0].self_attn.indexer.k_norm.register_forward_hook(lambda *x: x[-1] * 2)
    actual = model(PROMPTS).cache.pool.read()
    assert (actual["index_key.0"] - expected["index_key.0"]).abs().max() <= 1
    torch.testing.assert_close(actual["index_scale.0"], 2 * expected["index_scale.0"])


def test_a_global_hook():
    def hook(module, given, out):
        return out.tanh() if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        assert_patch_changes_nothing(stock_model(), slower=True)


def with_lora(model, **options):
    config = peft.LoraConfig(
        target_modules=r".*(q_b_proj|kv_b_proj|o_proj|wk|weights_proj)", **options
    )
    adapted = peft.get_peft_model(model, config)
    adapted.add_adapter("other", copy.deepcopy(config))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.1)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("settings", "options", "slower"),
    [
        ({"task_type": "CAUSAL_LM", "lora_dropout": 0.5}, {}, False),
        ({"lora_bias": True}, {}, True),
        ({"use_dora": True}, {}, True),
        ({}, {"adapter_names": ["other", "__base__"]}, True),
    ],
    ids=["plain", "bias", "dora", "per row"],
)
def test_peft_adapters(settings, options, slower):
    assert_patch_changes_nothing(with_lora(stock_model(), **settings), slower, **options)


def test_peft_around_a_model_with_no_head():
    assert_patch_changes_nothing(with_lora(stock_model().model, task_type="FEATURE_EXTRACTION"))


def quantised(model, activations=None, **options):
    weights = quantization.QuantizationArgs(num_bits=4, strategy="channel")
    scheme = quantization.QuantizationScheme(
        targets=["re:.*kv_b_proj"], weights=weights, input_activations=activations
    )
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, **options)
    quantization.apply_quantization_config(model, config)
    for layer in model.model.layers:
        projection = layer.self_attn.kv_b_proj
        projection.weight_scale.copy_(projection.weight.abs().amax(1, keepdim=True) / 7)
        projection.weight_zero_point.zero_()
    return model


@pytest.mark.parametrize("activations", [False, True])
def test_compressed_tensors(activations):
    per_token = quantization.QuantizationArgs(num_bits=4, strategy="token", dynamic=True)
    model = quantised(stock_model(), per_token if activations else None)
    assert (logits(model) - logits(stock_model())).abs().max() > 0.01
    assert_patch_changes_nothing(model, slower=activations)


def test_compressed_tensors_cache_quantisation_is_refused():
    model = quantised(stock_model(), kv_cache_scheme=quantization.QuantizationArgs())
    with pytest.raises(ParametersInvalid, match=r"cache: .*got QuantizedKVCache"):
        patch(model)(PROMPTS)


@each_family
@pytest.mark.parametrize(
    "on_disk", ["model.layers.1", "model.layers.0.self_attn", "model.layers.2.mlp"]
)
def test_a_device_map_that_offloads(tmp_path, family, on_disk):
    (model := stock_model(family)).save_pretrained(tmp_path)
    leaves = [name for name, module in model.named_modules() if not list(module.children())]
    places = {name: "cpu" for name in leaves if not name.startswith(on_disk)} | {on_disk: "disk"}
    model = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
    assert all(each.is_meta for each in model.get_submodule(on_disk).parameters())
    assert_patch_changes_nothing(model)


@pytest.mark.parametrize("family", ["hy", "mistral"])
def test_offloaded_sinks_and_shared_latents(family):
    assert_patch_changes_nothing(accelerate.cpu_offload(stock_model(family), "cpu"))


def offloaded_by_compressed_tensors(model):
    for module in model.modules():
        offload.offload_module(module, "cpu", "cpu")


OFFLOADS = {
    "accelerate": lambda model: accelerate.cpu_offload(model, "cpu"),
    "whole layers": lambda model: accelerate.cpu_offload(
        model, "cpu", preload_module_classes=["DeepseekV32Attention"]
    ),
    "compressed-tensors": offloaded_by_compressed_tensors,
}


@pytest.mark.parametrize("apply", OFFLOADS.values(), ids=OFFLOADS)
def test_offloading_before_or_after_patching(apply):
    apply(before := stock_model())
    assert_patch_changes_nothing(before)
    apply(after := patch(stock_model()))
    assert_same_logits(logits(after), logits(stock_model()))
    assert type(unpatch(after)(PROMPTS).cache) is transformers.DynamicCache
    assert type(patch(after)(PROMPTS).cache) is LatentCache


def test_each_layers_pages_are_on_its_device():
    """test_on_a_gpu.py runs such a model, with a GPU in place of the meta device."""
    (model := patch(stock_model())).model.layers[1].to("meta")
    pool = LatentCache(model).pool
    devices = [pool.pages(f"index_key.{layer}").device.type for layer in range(3)]
    assert devices == ["cpu", "meta", "cpu"]
    with pytest.raises(ParametersInvalid, match="layer 1 on cpu, got one with that layer on meta"):
        patch(stock_model())(PROMPTS, cache=LatentCache(model))


@pytest.mark.full
def test_a_compiled_wrapper():
    model = torch.compile(stock_model(num_hidden_layers=1), backend="eager")
    expected = model(PROMPTS).logits
    result = patch(model)(PROMPTS)
    assert isinstance(result.cache, LatentCache)
    assert_same_logits(result.logits, expected)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str
)
def test_patching_the_inner_model_serves_generate(options):
    model, ids = stock_model(), PROMPTS[:1].repeat(1, 2)
    expected = generate(model, ids, **options)
    patch(model.model)
    result = generate(model, ids, return_dict_in_generate=True, **options)
    assert isinstance(result.cache, LatentCache)
    assert torch.equal(result.sequences, expected)


def test_del_frees_the_weights_at_once():
    model = patch(stock_model())
    cache = generate(model, PROMPTS, return_dict_in_generate=True).cache
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()
    assert cache.get_seq_length() > 0


def test_what_the_patch_cannot_honour_raises():
    class Custom(type(stock_model().model.layers[0].self_attn.indexer)):
        def forward(self, *arguments, **options):
            return super().forward(*arguments, **options)[..., :2]

    custom, own, dropping, eager = (stock_model() for _ in range(4))
    custom.model.layers[2].self_attn.indexer.__class__ = Custom
    with pytest.raises(ParametersInvalid, match="Custom another library has wrapped or replaced"):
        patch(custom)
    assert type(custom(PROMPTS).cache) is transformers.DynamicCache

    patch(own).config._attn_implementation = "mine"
    patch(dropping).train().model.layers[0].self_attn.attention_dropout = 0.5
    patch(eager).set_attn_implementation("eager")
    for model, message in (own, "attn_impl"), (dropping, "eval mode"), (eager, "output_attentions"):
        with pytest.raises(ParametersInvalid, match=message):
            model(PROMPTS, output_attentions=True)


@pytest.mark.parametrize("call", [patch, LatentCache, ModelCache])
def test_an_unsupported_release_is_named(monkeypatch, call):
    model = stock_model()
    monkeypatch.setattr(
        "npu_ops.integrations.transformers.releases.transformers.__version__", "5.25.1"
    )
    with pytest.raises(ParametersInvalid, match=r"expected release 5.26 or 5.27, got 5.25.1"):
        call(model)
