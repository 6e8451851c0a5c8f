"""Checkpoints that are written here as DeepSeek writes its own."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from npu_ops import ParametersInvalid
from npu_ops.bench.timing import peak_bytes
from npu_ops.integrations.transformers import load_fp8, patch

from support.models import PROMPTS, SIZES, assert_same_logits

INDEX, FIRST, SECOND = "model.safetensors.index.json", "a.safetensors", "b.safetensors"
LATENTS = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"  # 576 rows, as in the real models
EXPERT = "model.layers.1.mlp.experts.11.up_proj.weight"
SCHEME = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
SCHEME |= {"scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
CONFIG = SIZES | {"hidden_size": 136, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
CONFIG |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "index_head_dim": 64}
CONFIG |= {"n_routed_experts": 12, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
CONFIG |= {"moe_intermediate_size": 8, "initializer_range": 0.05}


def quantise(matrix):
    """Return the codes and the scales, and round the matrix to what they stand for."""
    codes = torch.empty_like(matrix, dtype=torch.float8_e4m3fn)
    scales = torch.empty([-(-size // 128) for size in matrix.shape])
    for i, j in torch.ones_like(scales).nonzero().tolist():
        block = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
        scales[i, j] = matrix[block].abs().max() / 448 * (1 + i + 2 * j)
        codes[block] = (matrix[block] / scales[i, j]).to(codes.dtype)
        matrix[block] = codes[block].float() * scales[i, j]
    return codes, scales


def one_expert_a_tensor(model):
    for name, tensor in model.state_dict().items():
        if ".experts." not in name:
            yield name, tensor
            continue
        prefix, kind = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{prefix}.{expert}.{part}.weight", matrix


def write(directory, **sizes):
    """Return the model that the files hold. Each scale is in another shard than its weight."""
    torch.manual_seed(0)
    config = transformers.DeepseekV32Config(**CONFIG | sizes)
    model, shards = transformers.DeepseekV32ForCausalLM(config), {FIRST: {}, SECOND: {}}
    for name, tensor in one_expert_a_tensor(model):
        if (
            ".layers." in name
            and tensor.ndim == 2
            and "gate." not in name
            and "weights_" not in name
        ):
            shards[FIRST][name], shards[SECOND][f"{name}_scale_inv"] = quantise(tensor)
        else:
            shards[SECOND][name] = tensor.copy_(tensor.bfloat16()).bfloat16()
    shards[SECOND]["model.layers.61.enorm.weight"] = torch.ones(3)  # of the layer that drafts
    for shard, tensors in shards.items():
        save_file(tensors, directory / shard)
    places = {name: shard for shard, tensors in shards.items() for name in tensors}
    (directory / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    described = CONFIG | sizes | {"model_type": "deepseek_v32", "quantization_config": SCHEME}
    (directory / "config.json").write_text(json.dumps(described | {"torch_dtype": "bfloat16"}))
    (directory / "generation_config.json").write_text('{"max_new_tokens": 3}')
    return model.requires_grad_(False).eval()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return (directory := tmp_path_factory.mktemp("fp8")), write(directory)


@pytest.fixture
def directory(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "checkpoint")


def edit_json(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def put(directory, name, change):
    """Replace a tensor by `change(tensor)`, or remove it and its entry if that is None."""
    shard = directory / json.loads((directory / INDEX).read_text())["weight_map"][name]
    tensors = {key: x.clone() for key, x in load_file(shard).items()}
    if (new := change(tensors.pop(name))) is None:
        edit_json(directory / INDEX, lambda index: index["weight_map"].pop(name))
    save_file(tensors if new is None else tensors | {name: new.contiguous()}, shard)


def test_transformers_alone_cannot_load_it(directory):
    scheme = transformers.FineGrainedFP8Config(dequantize=True)  # its own choice with no GPU
    with pytest.raises(RuntimeError, match="conversion"):
        transformers.AutoModelForCausalLM.from_pretrained(directory, quantization_config=scheme)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_weight_is_its_codes_times_their_scales(written, dtype):
    model, expected = load_fp8(written[0], dtype=dtype), written[1].state_dict()
    assert (model.dtype, model.training) == (dtype, False)
    assert list(model.state_dict()) == list(expected)
    for name, weight in model.state_dict().items():
        assert torch.equal(weight, expected[name].to(weight.dtype)), name


def test_the_model_needs_its_files_no_more_and_can_be_patched_and_saved(written, directory):
    model = load_fp8(str(directory), dtype=torch.float32)
    for shard in (FIRST, SECOND):
        with (directory / shard).open("r+b") as file:
            file.write(bytes((directory / shard).stat().st_size))
    model.save_pretrained(directory / "plain")
    again = transformers.AutoModelForCausalLM.from_pretrained(directory / "plain")
    for each in (patch(model), again):
        assert_same_logits(each(PROMPTS).logits, written[1](PROMPTS).logits)
    assert model.generate(PROMPTS).shape == (2, 26)


def test_one_file_with_no_index_and_no_generation_config(written, directory):
    tensors = load_file(directory / FIRST) | load_file(directory / SECOND)
    save_file(tensors, directory / "model.safetensors")
    for name in (INDEX, "generation_config.json"):
        (directory / name).unlink()
    model = load_fp8(directory, dtype=torch.float32)
    assert_same_logits(model(PROMPTS).logits, written[1](PROMPTS).logits)


def test_options_reach_the_config_and_the_loader(written, tmp_path):
    assert len(load_fp8(written[0], num_hidden_layers=1).model.layers) == 1
    places = dict.fromkeys(("lm_head", "model.layers.0", "model.embed_tokens"), "cpu")
    places |= {"model.layers.1": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    options = {"device_map": places, "offload_folder": tmp_path, "attn_implementation": "eager"}
    model = load_fp8(written[0], dtype=torch.float32, **options)
    assert model.config._attn_implementation == "eager"
    assert model.model.layers[1].mlp.experts.down_proj.is_meta
    assert_same_logits(model(PROMPTS).logits, written[1](PROMPTS).logits)


def in_config(**changes):
    return lambda at: edit_json(at / "config.json", lambda config: config.update(changes))


def placed_in(shard):
    return lambda at: edit_json(at / INDEX, lambda x: x["weight_map"].update({LATENTS: shard}))


def changed(name, change):
    return lambda at: put(at, name, change)


def without(name):
    return lambda at: [put(at, each, lambda x: None) for each in (name, f"{name}_scale_inv")]


DAMAGE = {
    "a directory, got": shutil.rmtree,
    "a whole config.json": lambda at: (at / "config.json").write_text("{"),
    "a whole generation_config.json": lambda at: (at / "generation_config.json").write_text(""),
    f"a whole {INDEX}": lambda at: (at / INDEX).unlink(),
    f"an object in {INDEX}": lambda at: (at / INDEX).write_text("[]"),
    "a weight_map": lambda at: (at / INDEX).write_text("{}"),
    f"a whole {SECOND}": lambda at: (at / SECOND).unlink(),
    f"a whole {FIRST}": lambda at: (at / FIRST).write_bytes((at / FIRST).read_bytes()[:-9]),
    f"{LATENTS} in {SECOND}": placed_in(SECOND),
    "a file beside": placed_in(f"../checkpoint/{FIRST}"),
    "quant_method .* got None": in_config(quantization_config=None),
    "two positive integers": in_config(quantization_config=SCHEME | {"weight_block_size": [0, 1]}),
    r"blocks of \[64, 128\]": in_config(
        quantization_config=SCHEME | {"weight_block_size": [64, 128]}
    ),
    "model_type .* got 'other'": in_config(model_type="other"),
    r"lm_head.weight of shape \[70, 136\]": in_config(vocab_size=70),
    r"too few, such as model.layers.2\.": in_config(num_hidden_layers=3),
    f"{LATENTS}_scale_inv, since": changed(f"{LATENTS}_scale_inv", lambda x: None),
    f"the weight that {LATENTS}": changed(LATENTS, lambda x: None),
    r"\[5, 2\] floats .* got F32 \[4, 2\]": changed(f"{LATENTS}_scale_inv", lambda x: x[:4]),
    "an fp8 matrix .* got BF16": changed(LATENTS, lambda x: x.bfloat16()),
    f"infinity in {LATENTS}": changed(f"{LATENTS}_scale_inv", lambda x: x / 0),
    f"NaN or infinity in {EXPERT}": changed(EXPERT, lambda x: torch.full_like(x, torch.nan)),
    f"1 too few, such as {LATENTS}": without(LATENTS),
    "experts.11.up_proj.weight, like": without(EXPERT),
    r"experts.11.up_proj.weight, like .* got \[7, 136\]": changed(EXPERT, lambda x: x[:7]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(directory, message):
    DAMAGE[message](directory)
    with pytest.raises(ParametersInvalid, match=f"checkpoint: expected .*{message}"):
        load_fp8(directory)


@pytest.mark.full
def test_loading_takes_little_more_memory_than_the_model(tmp_path, written):
    load_fp8(written[0])  # imports take memory too
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_hidden_layers": 13}
    size = 2 * write(tmp_path, **sizes).num_parameters()
    ratio = peak_bytes(lambda: load_fp8(tmp_path)) / size
    assert 0.9 < ratio < 1.3
