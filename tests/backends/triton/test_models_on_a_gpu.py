"""Patched transformers models on a real GPU."""

import copy
import pickle

import accelerate
import pytest
import torch

import npu_ops
from npu_ops.integrations.transformers import CompressedCache, LatentCache, patch

from support import models, triton_fixture, v4_models
from support.models import CONFIGS, assert_same_logits, generate, stock_model
from support.v4_models import stock_v4

pytestmark = pytest.mark.skipif(not triton_fixture.HAS_GPU, reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("index_dtype", [None, torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_patched_model(family, index_dtype):
    stock, ours = (stock_model(family).cuda() for _ in range(2))
    patch(ours, index_dtype=index_dtype)
    ids = models.PROMPTS.cuda()
    ids[1, :4] = 0
    if index_dtype is None:
        assert_same_logits(*(x(ids, attention_mask=ids > 0).logits[ids > 0] for x in (ours, stock)))
    else:
        stock = patch(stock.cpu(), index_dtype=index_dtype)
    expected = generate(stock, ids.to(stock.device), num_beams=2)
    assert torch.equal(generate(ours, ids, num_beams=2).cpu(), expected.cpu())


def test_a_patched_v4():
    stock, ours = (stock_v4().cuda() for _ in range(2))
    ids = v4_models.PROMPTS.cuda()
    ids[1, :4] = 0
    assert_same_logits(*(x(ids, ids > 0).logits[ids > 0] for x in (patch(ours), stock)))
    assert torch.equal(generate(ours, ids, num_beams=2), generate(stock, ids, num_beams=2))


@pytest.mark.parametrize("index_dtype", [None, torch.float4_e2m1fn_x2], ids=str)
def test_a_patched_v4_of_true_widths_is_as_close_to_float32_as_stock_is(index_dtype):
    """It selects every entry, so that rounding cannot change the selection."""
    sizes = {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128}
    model = stock_v4(dtype=torch.bfloat16, index_topk=16, **sizes).cuda()
    ids = v4_models.PROMPTS.cuda()
    exact, stocks = copy.deepcopy(model).float()(ids).logits, model(ids).logits
    cache = CompressedCache(patch(model, index_dtype=index_dtype))
    ours = torch.cat([model(x, cache=cache).logits for x in ids.split([57, 1, 1, 1, 1], 1)], 1)
    assert (ours - exact).norm() < 1.5 * (stocks - exact).norm() < 0.2 * exact.norm()


@torch.no_grad()
@pytest.mark.parametrize("family", ["deepseek", "glm"])
@pytest.mark.parametrize("second", ["cpu", "offloaded"])
def test_a_patched_model_that_spans_devices(tmp_path, family, second):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0)
    places |= {"model.layers.0": 0, "model.layers.1": "cpu", "model.layers.2": 0}
    main_device = "cpu" if second == "cpu" else None  # else the CPU only stores the layer
    model = accelerate.dispatch_model(stock_model(family), places, main_device=main_device)
    ids, store = models.PROMPTS.cuda(), npu_ops.PrefixStore(tmp_path, "")
    ids[1, :3] = 0
    expected = generate(model, ids, num_beams=2), generate(model, ids[:1])
    assert torch.equal(generate(patch(model), ids, num_beams=2), expected[0])

    first, resumed = (LatentCache(model, page_size=4) for _ in range(2))
    model(ids[:1], cache=first)
    devices = [first.pool.pages(f"latent.{layer}").device.type for layer in range(3)]
    assert devices == ["cuda", "cpu" if second == "cpu" else "cuda", "cuda"]
    assert store.put(ids[0], first) == store.restore(ids[0], resumed) == 20
    assert torch.equal(
        generate(model, ids[:1], cache=pickle.loads(pickle.dumps(resumed))), expected[1]
    )
