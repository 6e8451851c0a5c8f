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
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0, "mscale": 1.0, "rope_theta": 1e4}
SLIDING = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 40, "head_dim": 20}
SLIDING |= {"qk_rope_head_dim": 8}
CONFIGS = {
    "deepseek": lambda sizes: transformers.DeepseekV32Config(**sizes, rope_parameters=dict(YARN)),
    "glm": lambda sizes: transformers.GlmMoeDsaConfig(
        **sizes, indexer_types=["full", "shared", "full"]
    ),
    "axk2": lambda sizes: transformers.AXK2Config(**sizes, **_yarn_and_biases()),
    "hy": lambda sizes: transformers.HYV4Config(
        **sizes,
        **_yarn_and_biases(),
        mlp_layer_types=["dense"] * 3,
        indexer_types=["full", "shared", "full"],
    ),
    "dots": lambda sizes: transformers.Dots3NoteTextConfig(
        **sizes,
        **_yarn_and_biases(),
        layer_types=["indexed_attention", "sliding_attention", "full_attention"],
        sliding_window=6,
        per_layer_config={1: SLIDING},
    ),
    # Layers 1 and 3 have no rope. The last three read the latents of layers 0, 1 and 0.
    "mistral": lambda sizes: transformers.MistralLarge4TextConfig(
        **sizes | {"num_hidden_layers": 5, "first_k_dense_replace": 5},
        **_yarn_and_biases(),
        no_rope_layers=[1, 0, 1, 0, 1],
        kv_source_layers=[0, 1, 0, 1, 0],
        indexer_types=["full", "full", "full", "shared", "shared"],
    ),
}
PROMPTS = torch.randint(1, 60, (2, 23), generator=torch.Generator().manual_seed(0))


def _yarn_and_biases():
    return {"rope_parameters": dict(YARN), "attention_bias": True}


def _in_a_wrapper(config):
    """With the smallest encoders. Token 60 stands for a part of an image."""
    tiny = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    tiny |= {"num_attention_heads": 2}
    vision = tiny | {"patch_size": 2}
    if config.model_type == "mistral_large4_text":
        vision |= {"model_type": "pixtral", "image_size": 8}
        return transformers.MistralLarge4ForConditionalGeneration(
            transformers.MistralLarge4Config(
                text_config=config, vision_config=vision, image_token_index=60
            )
        )
    tiny["adapter_out_dim"] = vision["adapter_out_dim"] = config.hidden_size
    return transformers.Dots3NoteForConditionalGeneration(
        transformers.Dots3NoteConfig(
            text_config=config,
            vision_config=vision | {"adapter_in_dim": 16, "mlp_layer_types": ["dense"]},
            audio_config=tiny | {"adapter_input_size": 16, "downsample_hidden_size": 2},
            image_token_id=60,
        )
    )


def stock_model(family="deepseek", seed=0, multimodal=False, **sizes):
    torch.manual_seed(seed)
    if multimodal or family == "mistral":  # which has a head only in its wrapper
        model = _in_a_wrapper(CONFIGS[family](SIZES | {"vocab_size": 61} | sizes))
    else:
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family](SIZES | sizes))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if any(part in name for part in ("norm", "bias", "sinks", "softmax_scaling")):
            parameter += torch.randn_like(parameter) / 4
    model.get_input_embeddings().weight[0].normal_(std=0.2)  # zeros would tie every index score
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
