import random
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from npu_ops import RotaryConfig, build_decoder_info, rotary_inv_freq

from support.oracles import metadata as oracle

pytestmark = pytest.mark.usefixtures("cpu_backend_on_best_isa")

PLAIN = [1, 0.1, 0.01, 0.001]
V32 = {
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
LLAMA3 = {"factor": 8.0, "original_max_position_embeddings": 8192}


def assert_rows(actual, rows, rtol=1e-6):
    torch.testing.assert_close(actual, torch.as_tensor(rows).float(), rtol=rtol, atol=0)


def test_worked_examples():
    assert_rows(rotary_inv_freq([16, 0], 8), [PLAIN, PLAIN])
    assert_rows(rotary_inv_freq([16], 8, scaling="Linear", scale=2), [[0.5, 0.05, 0.005, 0.0005]])
    assert_rows(
        rotary_inv_freq([32, 16, 17], 8, scaling="dynamic", scale=2, max_positions=16),
        [
            [1, 0.06933612, 0.004807498, 0.0003333333],
            PLAIN,
            [1, 0.09614997, 0.009244817, 0.0008888889],
        ],
    )


def test_a_short_sequence_after_a_long_one_has_the_original_base():
    options = {"scaling": "dynamic", "scale": 2, "max_positions": 16}
    assert rotary_inv_freq([1000], 8, **options)[0, 1] < 0.05
    assert_rows(rotary_inv_freq([3], 8, **options), [PLAIN])


@pytest.mark.parametrize("dim", [2, 4, 6, 128, 1030])
def test_dynamic_is_rounded_once(dim):
    rng = random.Random(dim)
    lengths = [rng.randrange(1 << rng.randrange(1, 32)) for _ in range(30)]
    actual = rotary_inv_freq(lengths, dim, base=5e5, scaling="dynamic", scale=3.5, max_positions=99)
    assert_rows(actual, [oracle.dynamic_inv_freq(n, dim, 5e5, 3.5, 99) for n in lengths], 1.2e-7)


@pytest.mark.parametrize(
    ("scaling", "scale"), [("none", 1), ("linear", 2), ("long", 2), ("yarn", 2), ("llama3", 2)]
)
def test_a_cache_is_copied_unscaled(scaling, scale):
    for _ in range(2):
        cache = torch.rand(8)[::2]
        actual = rotary_inv_freq([1, 99], 8, scaling=scaling, scale=scale, cache=cache)
        assert torch.equal(actual, cache.expand(2, 4))


def test_dynamic_ignores_a_cache():
    actual = rotary_inv_freq([1], 8, scaling="dynamic", max_positions=4, cache=torch.zeros(4))
    assert_rows(actual, [PLAIN])


@pytest.mark.parametrize(("dim", "base"), [(64, 10000.0), (128, 500000.0), (10, 50.0)])
@pytest.mark.parametrize(
    ("scaling", "parameters"),
    [
        ("linear", {"factor": 4.0}),
        ("dynamic", {"factor": 4.0}),
        ("yarn", V32),
        ("yarn", V32 | {"mscale": 0.707, "beta_fast": 8, "beta_slow": 2, "truncate": False}),
        ("yarn", V32 | {"beta_fast": 4, "beta_slow": 4, "truncate": False}),
        ("yarn", V32 | {"attention_factor": 1.5}),
        ("yarn", {"factor": 4.0, "original_max_position_embeddings": 64}),
        ("llama3", LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("llama3", LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 30.0}),
    ],
)
def test_transformers_agrees(dim, base, scaling, parameters):
    rope = {"rope_type": scaling, "rope_theta": base, **parameters}
    model = transformers.LlamaConfig(
        head_dim=dim, max_position_embeddings=16384, rope_parameters=rope
    )
    options = {"base": base, "scaling": scaling, "max_positions": 16384, **parameters}
    lengths = [5, 16384, 16385, 100000]
    config = RotaryConfig(dim, **options)

    actual = rotary_inv_freq(lengths, dim, **options)
    assert torch.equal(actual, build_decoder_info([1] * 4, lengths, rotary=config).inv_freq)
    for row, length in zip(actual, lengths, strict=True):
        expected, cos_sin_factor = ROPE_INIT_FUNCTIONS[scaling](model, seq_len=length)
        assert_rows(row, expected, rtol=5e-6)  # transformers works in float32
        assert config.cos_sin_factor == pytest.approx(cos_sin_factor)


def test_the_softmax_factor_of_v32():
    config = RotaryConfig(64, scaling="yarn", **V32)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, **V32}
    model = transformers.DeepseekV3Config(
        **sizes, max_position_embeddings=163840, rope_parameters=rope
    )
    assert 192**-0.5 * config.softmax_factor == pytest.approx(DeepseekV3Attention(model, 0).scaling)
    assert 192**-0.5 * config.softmax_factor == pytest.approx(0.1352, abs=5e-5)
    assert replace(config, mscale_all_dim=None).softmax_factor == 1
    assert replace(config, scaling="linear").softmax_factor == 1


def test_nothing_to_compute():
    assert rotary_inv_freq([], 8).shape == (0, 4)
    assert rotary_inv_freq([3], 0).shape == (1, 0)
    assert build_decoder_info([1], rotary=RotaryConfig(0)).inv_freq is None
