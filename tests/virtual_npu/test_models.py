import pytest
import torch
import transformers

from support import models


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [models.stock_model, models.decoder])
def test_a_stock_model_generates_the_cpus_tokens(build, dtype, chip):
    model, prompts = build().to(dtype), models.PROMPTS.clone()
    prompts[1, :5] = 0
    expected = models.generate(model, prompts)
    tokens = models.generate(model.to("npu"), prompts.npu())
    assert tokens.is_npu
    assert tokens.tolist() == expected.tolist()


def test_a_model_with_experts_loads_straight_onto_a_card(tmp_path):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    model = models.stock_model(first_k_dense_replace=1, moe_intermediate_size=16, **experts)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="npu:1")
    tokens = models.generate(loaded, models.PROMPTS.to("npu:1"))
    assert tokens.tolist() == models.generate(model, models.PROMPTS).tolist()
    sampled = models.generate(loaded, models.PROMPTS.to("npu:1"), do_sample=True, top_p=0.9)
    assert sampled.shape == tokens.shape


@pytest.mark.slow
def test_smollm2_generates_the_cpus_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=24)
    tokens = model.to("npu").generate(**prompt.to("npu"), max_new_tokens=24)
    assert tokens.tolist() == expected.tolist()
    assert "Paris" in tokenizer.decode(tokens[0])
