"""A tiny DeepSeek-V4 with random weights, and all three types of layer."""

import torch
import transformers

SLIDING, CSA, HCA = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
WINDOW, K = 10, 5
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
SIZES = {
    "vocab_size": 60,
    "hidden_size": 48,
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,  # all of them, so that rounding cannot change the routing
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": WINDOW,
    "index_n_heads": 64,  # with few, ReLU leaves ties at 0, which stock breaks in no set order
    "index_head_dim": 32,
    "index_topk": K,
    "compress_rates": {CSA: 4, HCA: 12},
    "layer_types": [SLIDING, CSA, HCA],
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
PROMPTS = torch.randint(1, 60, (2, 61), generator=torch.Generator().manual_seed(0))


def stock_v4(seed=0, dtype=torch.float32, **sizes):
    torch.manual_seed(seed)
    sizes = SIZES | {"rope_parameters": dict(YARN)} | sizes
    layers = len(sizes["layer_types"])
    config = transformers.DeepseekV4Config(
        **sizes, num_hidden_layers=layers, mlp_layer_types=["moe"] * layers
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "norm" in name:
            parameter += torch.randn_like(parameter) / 4
        if name.endswith(("sinks", "position_bias")):  # they start at 0
            parameter.normal_()
    return model.eval()
