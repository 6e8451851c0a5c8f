"""Tiny transformers models with random weights."""

import torch
import transformers

K = 8
SIZES = {
    "vocab_size": 60,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 10,
    "index_n_heads": 32,  # with few, ReLU leaves ties at 0, which stock breaks in no set order
    "index_head_dim": 32,
    "index_topk": K,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0, "mscale": 1.0, "rope_theta": 1e4}
CONFIGS = {
    "deepseek": lambda sizes: transformers.DeepseekV32Config(**sizes, rope_parameters=dict(YARN)),
    "glm": lambda sizes: transformers.GlmMoeDsaConfig(
        **sizes, indexer_types=["full", "shared", "full"]
    ),
}
PROMPTS = torch.randint(1, 60, (2, 23), generator=torch.Generator().manual_seed(0))


def stock_model(family="deepseek", seed=0, **sizes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family](SIZES | sizes))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "norm" in name:
            parameter += torch.randn_like(parameter) / 4
    return model.eval()


def generate(model, ids, **options):
    return model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=10, **options)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def decoder(**sizes):
    """An ordinary one, with two KV heads of 12 channels."""
    torch.manual_seed(0)
    shared = {name: SIZES[name] for name in list(SIZES)[:3]} | {"num_attention_heads": 4}
    sizes = shared | {"num_hidden_layers": 2, "num_key_value_heads": 2} | sizes
    return (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        .requires_grad_(False)
        .eval()
    )
