"""rounding="fast" on int8 rows, which some of the CPU's instruction sets multiply as integers."""

import pytest
import torch

from npu_ops import sparse_attention

from support.inputs.attention import mla_request, oracle, random_request, stored

IN_INTEGERS = ("avx512_vnni", "avx512_bf16", "amx")


def attend(request, **options):
    return sparse_attention(**stored([request], page_size=16), scale=0.04, **options)[0]


def error_of_each_head(request):
    exact, _ = oracle(request, 0.04)
    return (attend(request, rounding="fast") - exact).norm(dim=-1) / exact.norm(dim=-1)


@pytest.mark.parametrize("heads", [9, 32, 48, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_error_of_mla(cpu_backend, heads, dtype):
    torch.manual_seed(heads)
    request = mla_request(300, 2, heads=heads, k=330, dtype=dtype, cache_dtype=torch.int8)
    assert error_of_each_head(request).max() < 0.025


def test_separate_values_with_scales_of_either_sign_and_any_size(cpu_backend):
    torch.manual_seed(0)
    shape = {"heads": 40, "kv_heads": 2, "width": 64, "value_width": 192, "groups": 2, "k": 150}
    request = random_request(200, 2, **shape, cache_dtype=torch.int8)
    request.value_scale *= torch.tensor([1e-12, 1e6])
    for scales in (request.key_scale, request.value_scale):
        scales[::3] *= -1
    exact, _ = oracle(request, 0.04)
    found, exact = (x.unflatten(-1, (2, -1)) for x in (attend(request, rounding="fast"), exact))
    assert ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.025


def test_only_fast_rounding_multiplies_in_integers(cpu_backend):
    request = mla_request(100, 1, heads=16, k=70, dtype=torch.float32, cache_dtype=torch.int8)
    same = torch.equal(attend(request), attend(request, rounding="fast"))
    assert same == (cpu_backend not in IN_INTEGERS)


@pytest.mark.parametrize("spoiled", ["query", "key_scale", "value_scale"])
def test_a_nan_shows(cpu_backend, spoiled):
    request = random_request(5, 1, heads=16, value_width=32, cache_dtype=torch.int8)
    request.indices[:] = torch.arange(12) % 5
    getattr(request, spoiled)[0, 0, 0] = torch.nan
    out = attend(request, rounding="fast")[0]
    assert out[0].isnan().all()
    assert out[1:].isnan().any() == (spoiled != "query")


def test_a_query_of_zeros_takes_the_mean(cpu_backend):
    torch.manual_seed(0)
    request = random_request(50, 1, heads=16, k=40, cache_dtype=torch.int8)
    request.query.zero_()
    assert error_of_each_head(request).max() < 0.01
