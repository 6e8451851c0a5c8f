import pytest
import torch

from npu_ops import KVCache, ParametersInvalid

from support.oracles import kv_cache as oracle

pytestmark = pytest.mark.usefixtures("cpu_backend")

MODES = ["int8", "tq3", "tq4"]


def cached(values, mode, dtype=torch.float32, splits=()):
    cache = KVCache(*values.shape[1:], dtype=dtype, key_mode=mode, page_size=4)
    for part in values.tensor_split(splits):
        cache.append(part, part)
    return cache


def stored(cache):
    return cache.pool.read()["key"].numpy().tobytes()


def test_the_int8_example():
    rows = cached(torch.tensor([[[-1, 0, 0.5, 2]]]), "INT8").pool.read()["key"][0, 0]
    assert rows[:4].view(torch.int8).tolist() == [-128, -43, -1, 127]
    assert torch.equal(rows[4:].view(torch.float32), torch.tensor([0.011764706, 0.5058824]))


@pytest.mark.parametrize(
    ("mode", "block", "decoded"),
    [
        ("tq3", "ed394a53757d8175492a4d24c931", [-1.107538, -0.824597]),
        ("tq4", "ed39252a4a7aea1a717b33a3454788887929", [-1.217949, -1.017790]),
    ],
)
def test_the_tq_examples(mode, block, decoded):
    cache = cached(torch.tensor([[[(i * i % 11 - 5) / 4 for i in range(32)]]]), mode)
    assert stored(cache).hex() == block
    assert cache.read()[0][0, 0, :2].tolist() == pytest.approx(decoded, abs=1e-6)


@pytest.mark.parametrize(("mode", "indices"), [("tq3", "dbb66d" * 4), ("tq4", "77" * 16)])
def test_a_zero_block(mode, indices):
    cache = cached(torch.zeros(1, 1, 32), mode)
    assert stored(cache).hex() == "0000" + indices
    assert not cache.read()[0].any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [1, 5, 32, 33, 80, 128, 200])
def test_bytes_and_values_match_the_oracle(mode, width):
    generator = torch.Generator().manual_seed(width)
    dtype = (torch.float32, torch.float16, torch.bfloat16)[width % 3]
    values = torch.randn(12, width, 3, generator=generator).mT  # strided channels
    values *= 10.0 ** torch.arange(-8, 4)[:, None, None]  # the smallest scales are subnormal
    values[3, 0], values[4, 1], values[5, 2, ::2] = 7, -0.0, 0
    values[6, 0] = torch.arange(width) % 7 * 42.5  # steps that end in a half
    values = values.to(dtype)

    expected_bytes, expected = oracle.through(values, mode)
    for splits in [(), (0, 1, 2, 7)]:
        cache = cached(values, mode, dtype, splits)
        assert stored(cache) == expected_bytes
        assert torch.equal(cache.read()[0], expected.to(dtype))


@pytest.mark.parametrize(("mode", "most"), [("int8", 5e-5), ("tq4", 0.0092), ("tq3", 0.033)])
def test_the_error_on_gaussian_data(mode, most):
    torch.set_num_threads(3)
    values = torch.randn(500, 4, 128, generator=torch.Generator().manual_seed(0))
    error = (cached(values, mode).read()[0] - values).square().sum() / values.square().sum()
    assert most / 2 < error <= most


def test_int8_does_not_clip_to_the_first_append():
    values = torch.tensor([[[0.0, 1]], [[5, 5]], [[-300, 210]]])
    torch.testing.assert_close(cached(values, "int8", splits=(1, 2)).read()[0], values)


def test_the_largest_tq_block():
    assert stored(cached(torch.full((1, 1, 32), 65519.0), "tq4"))[:2].hex() == "ff7b"
    with pytest.raises(ParametersInvalid, match=r"key\[0, 0\]: .*fits float16.*65520"):
        cached(torch.full((1, 1, 32), 65520.0), "tq4")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("channel", [0, 17, 36])
def test_what_has_no_encoding_changes_nothing(mode, bad, channel):
    cache, good = KVCache(2, 37, key_mode="int8", value_mode=mode), torch.randn(20, 2, 37)
    cache.append(good, good)
    before, value = cache.read(), good.clone()
    value[19, 1, channel] = bad
    with pytest.raises(ParametersInvalid, match=rf"value\[19, 1.*mode {mode}"):
        cache.append(good, value)
    assert all(map(torch.equal, cache.read(), before))


def test_mode_none_stores_anything_in_the_caches_dtype():
    values = torch.tensor([[[torch.inf, 1 + 2**-10]]], dtype=torch.float64, requires_grad=True)
    key, _ = cached(values, "none", torch.bfloat16).read()
    assert (key.tolist(), key.dtype, key.requires_grad) == (
        [[[torch.inf, 1]]],
        torch.bfloat16,
        False,
    )
