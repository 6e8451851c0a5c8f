"""Small random checkpoints. The sizes that the vendor's operators fix are the real model's."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

Weights = dict[str, Tensor]
VOCABULARY = 256
_SIZES: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "max_position_embeddings": 163840,
    "initializer_range": 0.05,  # with the default, attention hardly changes the result
    "eos_token_id": None,
    # vLLM reads these three, and transformers has no need of them.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_GLM: dict[str, Any] = {
    "mlp_layer_types": ["dense", "sparse"],
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}
# In the form of DeepSeek's own config.json, which both libraries read.
_V4: dict[str, Any] = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 4096,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
# Where transformers saves a weight under another name than DeepSeek's, which vllm-ascend needs.
_V4_NAMES = {
    "model.": "",
    "embed_tokens.": "embed.",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
}
_QUANTISED = re.compile(
    r"\.((q_a|q_b|kv_a|o|gate|up|down)_proj\w*|w[123]|wq_[ab]|attn\.wkv)\.weight$"
)


def save(family: str, folder: Path) -> Path:
    """A model of the family "deepseek" (V3.2), "glm" (GLM-5) or "v4" (DeepSeek-V4).

    The first two have one dense layer and one MoE layer.
    """
    if family == "v4":
        return _save_v4(folder)
    if family == "glm":
        config: Any = transformers.GlmMoeDsaConfig(**_SIZES, **_GLM)
    else:
        config = transformers.DeepseekV32Config(**_SIZES, rope_parameters=dict(_YARN))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.state_dict().values():
        if weight.ndim == 1:  # norms and biases, which start as constants
            weight += torch.randn_like(weight) / 10
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def _save_v4(folder: Path) -> Path:
    """A layer of each attention type. The first routes its tokens by their ids."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_V4))
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.state_dict().items():
        if name.endswith("tid2eid"):
            choices = torch.rand(VOCABULARY, config.n_routed_experts).argsort()
            weight.copy_(choices[:, : weight.shape[1]])
        elif name.endswith("sinks"):
            weight.normal_(6, 1)  # high enough to compete with a window's keys
        elif name.endswith(("position_bias", "embed_tokens.weight")):
            weight.normal_()
        elif weight.ndim == 1:
            weight += torch.randn_like(weight) / 10
            weight *= 2 if "kv_norm" in name else 1  # so that attention prefers some keys
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(_V4))
    weights = load_file(folder / "model.safetensors")
    for ours, deepseeks in _V4_NAMES.items():
        weights = {name.replace(ours, deepseeks): weight for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def with_broken_indexer(source: Path, folder: Path) -> Path:
    """The indexer then prefers the keys that it should drop."""

    def negate(weights: Weights) -> Weights:
        return {k: -v if "indexer.weights_proj" in k else v for k, v in weights.items()}

    return _edited(source, folder, negate)


def with_int8_weights(source: Path, folder: Path) -> Path:
    """Dynamic W8A8, in the format of the vendor's ModelSlim."""

    def quantise(weights: Weights) -> Weights:
        description = dict.fromkeys(weights, "FLOAT")
        for name in filter(_QUANTISED.search, list(weights)):
            scale = weights[name].abs().amax(1, keepdim=True) / 127
            codes = (weights[name].float() / scale).round().clamp(-127, 127).to(torch.int8)
            parts = {name: codes, f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}
            weights |= parts
            description |= dict.fromkeys(parts, "W8A8_DYNAMIC")
        (folder / "quant_model_description.json").write_text(json.dumps(description))
        return weights

    return _edited(source, folder, quantise)


def with_draft_layer(source: Path, folder: Path) -> Path:
    """An MTP layer. It is much like the model, so some of its guesses are right."""

    def add(weights: Weights) -> Weights:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
        last, size = f"model.layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
        draft = {k.removeprefix(last): v for k, v in weights.items() if k.startswith(last)} | {
            "embed_tokens.weight": weights["model.embed_tokens.weight"],
            "enorm.weight": torch.ones(size),
            "hnorm.weight": torch.ones(size),
            "eh_proj.weight": torch.eye(size).repeat(1, 2),
            "shared_head.norm.weight": weights["model.norm.weight"],
            "shared_head.head.weight": weights["lm_head.weight"],
        }
        prefix = f"model.layers.{config['num_hidden_layers']}."
        return weights | {prefix + k: v.to(torch.bfloat16, copy=True) for k, v in draft.items()}

    return _edited(source, folder, add)


def _edited(source: Path, folder: Path, edit: Callable[[Weights], Weights]) -> Path:
    shutil.copytree(source, folder)
    save_file(edit(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder
