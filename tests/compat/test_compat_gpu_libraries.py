"""compat.deep_gemm and compat.flash_mla, against their formulas and the libraries themselves."""

import importlib.util

import pytest
import torch

from npu_ops import ParametersInvalid, testing
from npu_ops._core.samples import copy_to
from npu_ops.compat import deep_gemm, flash_mla

FP8, INF = torch.float8_e4m3fn, torch.inf


def as_bytes(*parts):
    return torch.cat([x.flatten(1).view(torch.uint8) for x in parts], 1)


def logits(q, keys, scales, weights, starts, ends):
    scores = ((q.double() @ keys.double().T).relu() * weights[..., None]).sum(1) * scales
    positions = torch.arange(len(keys))
    return scores.masked_fill((positions < starts[:, None]) | (positions >= ends[:, None]), -INF)


def prefill_logits_inputs(heads=4):
    torch.manual_seed(0)
    q, keys = torch.randn(6, heads, 128).to(FP8), torch.randn(200, 128).to(FP8)
    starts, ends = torch.tensor([[0, 0, 70, 70, 9, 199], [1, 70, 71, 200, 9, 200]]).int()
    return q, (keys, torch.rand(200) + 0.5), torch.randn(6, heads), starts, ends


def paged_logits_inputs(tokens, heads=4):
    """Return the arguments, and each request's keys and scales."""
    torch.manual_seed(0)
    keys, scales = torch.randn(6, 64, 128).to(FP8), torch.rand(6, 64) + 0.5
    table, q = torch.tensor([[4, 0, 2], [5, 1, 3]]).int(), torch.randn(2, tokens, heads, 128)
    lengths = (torch.tensor([[150], [7]]) + torch.arange(1 - tokens, 1)).int()
    cache = as_bytes(keys, scales).view(6, 64, 1, 132)
    given = q.to(FP8), cache, torch.randn(2 * tokens, heads), lengths, table
    return given, keys.float()[table].flatten(1, 2), scales[table].flatten(1)


def test_prefill_logits(backend_on_best_isa):
    q, kv, weights, starts, ends = given = prefill_logits_inputs()
    expected = logits(q, *kv, weights, starts, ends)
    testing.assert_scores_close(deep_gemm.fp8_mqa_logits(*given), expected, rtol=2e-3)
    padded = torch.nn.functional.pad(expected, (0, 130), value=-INF)
    from_start = torch.stack([row[i : i + 130] for row, i in zip(padded, starts, strict=True)])
    testing.assert_scores_close(deep_gemm.fp8_mqa_logits(*given, False, 130), from_start, rtol=2e-3)


@pytest.mark.parametrize(("tokens", "columns"), [(1, 150), (2, 192), (2, 300)])
def test_paged_logits(backend_on_best_isa, tokens, columns):
    (q, cache, weights, lengths, table), keys, scales = paged_logits_inputs(tokens)
    requests = zip(q, keys, scales, weights.split(tokens), 0 * lengths, lengths, strict=True)
    expected = torch.cat([logits(*each) for each in requests])
    expected = torch.nn.functional.pad(expected, (0, columns - 192), value=-INF)
    for form in (lengths, lengths[:, -1]):
        plan = deep_gemm.get_paged_mqa_logits_metadata(form, 64, 132)
        actual = deep_gemm.fp8_paged_mqa_logits(q, cache, weights, form, table, plan, columns)
        testing.assert_scores_close(actual, expected, rtol=2e-3)


def random_fp4(*shape, width):
    """Return DeepGEMM's pair, and the values that it stands for."""
    codes, exponents = torch.randint(16, (*shape, width)), torch.randint(123, 127, (*shape, 4))
    exponents[..., width // 32 :] = 255  # NaN, where no channel has a scale
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8]
    scales = 2.0 ** (exponents[..., : width // 32] - 127)
    values = sizes * (1 - codes // 8 * 2) * scales.repeat_interleave(32, -1)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().view(torch.int8)
    return (packed, exponents.byte().view(torch.int32)[..., 0]), values


@pytest.mark.parametrize("width", [64, 128])
def test_fp4_prefill_logits(backend_on_best_isa, width):
    fp8_q, fp8_kv, *rest = prefill_logits_inputs()
    (q, queries), (kv, keys) = random_fp4(6, 4, width=width), random_fp4(200, width=width)
    actual = deep_gemm.fp8_fp4_mqa_logits(q, kv, *rest)
    testing.assert_scores_close(actual, logits(queries, keys, 1, *rest))
    rounded = deep_gemm.fp8_fp4_mqa_logits((fp8_q, None), fp8_kv, *rest, True, 0, torch.bfloat16)
    assert torch.equal(rounded, deep_gemm.fp8_mqa_logits(fp8_q, fp8_kv, *rest).bfloat16())


def fp4_paged_inputs(width, heads=4):
    (_, _, *rest), _, _ = paged_logits_inputs(2, heads)
    (q, queries), (kv, keys) = random_fp4(2, 2, heads, width=width), random_fp4(6, 64, width=width)
    return (q, as_bytes(*kv).view(6, 64, 1, -1), *rest), queries, keys[rest[-1]].flatten(1, 2)


@pytest.mark.parametrize("width", [64, 128])
def test_fp4_paged_logits(backend_on_best_isa, width):
    given, queries, keys = fp4_paged_inputs(width)
    weights, lengths = given[2:4]
    requests = zip(queries, keys, [1, 1], weights.split(2), 0 * lengths, lengths, strict=True)
    expected = torch.cat([logits(*each) for each in requests])
    testing.assert_scores_close(deep_gemm.fp8_fp4_paged_mqa_logits(*given, None, 192), expected)


def attended(q, rows, indices, lengths, sinks, scale):
    """Return the output, the largest logits and the lse, for [S, H, D] and indices [S, k]."""
    valid = (indices >= 0) & (indices < len(rows))
    valid &= torch.arange(indices.shape[1]) < lengths[:, None]
    chosen = rows.double()[indices.where(valid, 0)]
    scores = (q.double() @ chosen.mT * scale).masked_fill(~valid[:, None], -INF)
    lse = scores.logsumexp(2)
    weights = (scores - torch.logaddexp(lse, sinks.double())[..., None]).exp()
    return weights @ chosen[..., :512], scores.amax(2), lse.masked_fill(lse == -INF, INF)


def attention_inputs(heads=4):
    torch.manual_seed(0)
    indices = torch.randint(0, 192, (4, 128)).int()
    indices[0, ::3], indices[1] = -1, -1
    q, rows = torch.randn(4, heads, 576).bfloat16(), torch.randn(192, 576).bfloat16()
    return q, rows, indices, torch.tensor([128, 128, 70, 70]).int(), torch.randn(heads)


def quantised(rows):
    """Return FlashMLA's pages, and the rows that they stand for."""
    codes, scales = (rows[:, :512] * 4).to(FP8), 2.0 ** torch.randint(-3, 0, (len(rows), 4))
    values = torch.cat([codes.float() * scales.repeat_interleave(128, 1), rows[:, 512:]], 1)
    return as_bytes(codes, scales, rows[:, 512:]).view(-1, 64, 1, 656), values


def quantised_for_v4(rows, page_size):
    """As `quantised`, in pages that are padded to a multiple of 576 bytes."""
    codes, exponents = (rows[:, :448] * 4).to(FP8), torch.randint(124, 127, (len(rows), 8))
    scales = 2.0 ** (exponents[:, :7] - 127)
    values = torch.cat([codes.float() * scales.repeat_interleave(64, 1), rows[:, 448:]], 1)
    parts = as_bytes(codes, rows[:, 448:]), exponents.byte()
    pages = as_bytes(*(x.view(len(rows) // page_size, -1) for x in parts))
    padded = torch.nn.functional.pad(pages, (0, -pages.shape[1] % 576))
    return padded[:, : pages.shape[1]].unflatten(1, (page_size, 1, 584)), values


def decoded(library, q, cache, indices, lengths, sinks, **extra):
    options = {"indices": indices.view(2, 2, -1), "attn_sink": sinks, "topk_length": lengths}
    options |= extra
    plan, splits = library.get_mla_metadata()
    return library.flash_mla_with_kvcache(
        q.unflatten(0, (2, 2)), cache, None, None, 512, plan, splits, is_fp8_kvcache=True, **options
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2, check_dtype=False)


def test_sparse_prefill(backend_on_best_isa):
    q, rows, indices, lengths, sinks = attention_inputs()
    indices[2, 5] = 192
    actual = flash_mla.flash_mla_sparse_fwd(
        q, rows[:, None], indices[:, None], 0.05, 512, sinks, lengths
    )
    assert [x.dtype for x in actual] == [torch.bfloat16, torch.float32, torch.float32]
    assert_close(actual, attended(q, rows, indices, lengths, sinks, 0.05))


@pytest.mark.parametrize("padded_pages", [False, True])
def test_sparse_decode(backend_on_best_isa, padded_pages):
    q, rows, indices, lengths, sinks = attention_inputs()
    cache, values = quantised(rows)
    cache = cache.repeat(1, 2, 1, 1)[:, :64] if padded_pages else cache
    out, _, lse = attended(q, values, indices, lengths, sinks, 576**-0.5)
    expected = out.unflatten(0, (2, 2)), lse.unflatten(0, (2, 2)).transpose(1, 2)
    assert_close(decoded(flash_mla, q, cache, indices, lengths[::2], sinks), expected)


@pytest.mark.parametrize(("extra_rows", "page_size"), [(0, 0), (10, 2), (320, 64)])
def test_v4_decode(backend_on_best_isa, extra_rows, page_size):
    q, rows, indices, lengths, sinks = attention_inputs()
    (cache, values), q = quantised_for_v4(rows[:, :512], 64), q[..., :512]
    indices[2, 5], extra = 192, {}
    joined = indices.where((indices < 192) & (torch.arange(128) < lengths[:, None]), -1)
    if extra_rows:
        more, its_values = quantised_for_v4(torch.randn(extra_rows, 512).bfloat16(), page_size)
        slots, counts = torch.randint(-1, extra_rows + 3, (4, 70)), torch.tensor([0, 0, 66, 66])
        extra = {"extra_k_cache": more, "extra_topk_length": counts[::2].int()}
        extra["extra_indices_in_kvcache"] = slots.int().view(2, 2, -1)
        counted = (slots >= 0) & (torch.arange(70) < counts[:, None])
        values = torch.cat([values, its_values])
        joined = torch.cat([joined, (slots + 192).where(counted, -1)], 1)
    out, _, lse = attended(q, values, joined, lengths + 999, sinks, 512**-0.5)
    expected = out.unflatten(0, (2, 2)), lse.unflatten(0, (2, 2)).transpose(1, 2)
    assert_close(decoded(flash_mla, q, cache, indices, lengths[::2], sinks, **extra), expected)


@pytest.mark.parametrize("first_pages", [0, 1])
def test_656_byte_rows_in_two_caches_give_what_they_do_in_one(first_pages):
    q, rows, indices, _, sinks = attention_inputs()
    (cache, _), cut = quantised(rows), 64 * first_pages
    extra = {"extra_k_cache": cache[first_pages:]}
    extra["extra_indices_in_kvcache"] = (indices - cut).view(2, 2, -1)
    actual = decoded(flash_mla, q, cache[:first_pages], indices, None, sinks, **extra)
    assert_close(actual, decoded(flash_mla, q, cache, indices, None, sinks))


def test_errors_name_the_arguments_for_v4():
    q, rows, indices, lengths, sinks = attention_inputs()
    cache, slots = quantised_for_v4(rows[:, :512], 64)[0], indices.view(2, 2, -1)
    whole = {"extra_k_cache": cache, "extra_indices_in_kvcache": slots}
    for name, changed in (
        ("extra_k_cache: .*584", {"extra_k_cache": quantised(rows)[0]}),
        ("extra_indices_in_kvcache: expected None", {"extra_k_cache": None}),
        ("extra_indices_in_kvcache", {"extra_indices_in_kvcache": None}),
        ("extra_topk_length", {"extra_topk_length": lengths}),
        ("attn_sink", {"attn_sink": sinks[1:]}),
    ):
        with pytest.raises(ParametersInvalid, match=f"^{name}"):
            decoded(flash_mla, q[..., :512], cache, indices, None, sinks, **whole | changed)
    (fp8_q, kv, *rest), (q, _) = prefill_logits_inputs(), random_fp4(6, 4, width=128)
    for name, given in (("q: ", fp8_q), ("q.1.", (q[0], q[1].float())), ("kv.0.", q)):
        with pytest.raises(ParametersInvalid, match=f"^{name}"):
            deep_gemm.fp8_fp4_mqa_logits(given, kv, *rest)


def test_errors_name_the_librarys_arguments():
    q, kv, weights, starts, ends = prefill_logits_inputs()
    with pytest.raises(ParametersInvalid, match=r"^cu_seq_len_k_end: .*6"):
        deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends[1:])
    (q, cache, weights, lengths, table), _, _ = paged_logits_inputs(1)
    with pytest.raises(ParametersInvalid, match=r"^context_lens"):
        deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths + 99, table, None, 192)
    q, rows, indices, lengths, sinks = attention_inputs()
    with pytest.raises(ParametersInvalid, match=r"^attn_sink"):
        decoded(flash_mla, q, quantised(rows)[0], indices, None, sinks[1:])
    with pytest.raises(ParametersInvalid, match="only sparse attention"):
        flash_mla.flash_mla_with_kvcache(q[None], rows, None, None, 512, None)


def real(name):
    if not (torch.cuda.is_available() and importlib.util.find_spec(name)):
        pytest.skip(f"needs a GPU and {name}")
    return importlib.import_module(name)


def on_gpu(values):
    return tuple(on_gpu(x) if isinstance(x, tuple) else x.cuda() for x in values)


def test_prefill_logits_are_deep_gemms():
    theirs, given = real("deep_gemm"), on_gpu(prefill_logits_inputs(64))
    actual, expected = (x.fp8_mqa_logits(*given) for x in (deep_gemm, theirs))
    testing.assert_scores_close(actual, expected, rtol=2e-3)


@pytest.mark.parametrize("tokens", [1, 2])
def test_paged_logits_are_deep_gemms(tokens):
    theirs, given = real("deep_gemm"), on_gpu(paged_logits_inputs(tokens, 64)[0])
    plans = [
        x.get_paged_mqa_logits_metadata(given[3], 64, theirs.get_num_sms())
        for x in (deep_gemm, theirs)
    ]
    assert (plans[0].shape, plans[0].dtype) == (plans[1].shape, plans[1].dtype)
    actual, expected = (x.fp8_paged_mqa_logits(*given, plans[1], 192) for x in (deep_gemm, theirs))
    unwritten = torch.arange(192, device="cuda") >= given[3].view(-1, 1)
    testing.assert_scores_close(actual, expected.masked_fill(unwritten, -INF), rtol=2e-3)


@pytest.mark.parametrize("heads", [64, 128])
def test_attention_is_flash_mlas(heads):
    theirs, (q, rows, indices, lengths, sinks) = real("flash_mla"), attention_inputs(heads)
    given = on_gpu((q, quantised(rows)[0], indices))
    assert_close(*(decoded(x, *given, None, sinks.cuda()) for x in (flash_mla, theirs)))
    given = *on_gpu((q, rows[:, None], indices[:, None])), 0.05, 512, *on_gpu((sinks, lengths))
    assert_close(*(tuple(x.flash_mla_sparse_fwd(*given)) for x in (flash_mla, theirs)))


@pytest.mark.parametrize("heads", [64, 128])
def test_v4_attention_is_flash_mlas(heads):
    theirs, (q, rows, indices, lengths, sinks) = real("flash_mla"), attention_inputs(heads)
    caches = (quantised_for_v4(rows[:, x : x + 512], size)[0] for x, size in ((0, 64), (64, 2)))
    cache, more = copy_to(dict(enumerate(caches)), "cuda").values()  # it keeps the padding
    q, indices, lengths, sinks = on_gpu(
        (q[..., :512].clone(), indices, lengths[::2].clone(), sinks)
    )
    extra = {"extra_k_cache": more, "extra_topk_length": lengths.flip(0)}
    extra["extra_indices_in_kvcache"] = indices.flip(1).view(2, 2, -1)
    given = q, cache, indices, lengths, sinks
    assert_close(*(decoded(x, *given, **extra) for x in (flash_mla, theirs)))


def test_fp4_logits_are_deep_gemms():
    theirs, given = real("deep_gemm"), on_gpu(fp4_paged_inputs(128, 64)[0])
    if torch.cuda.get_device_capability()[0] != 10:
        pytest.skip("DeepGEMM takes FP4 only on Blackwell")
    plan = theirs.get_paged_mqa_logits_metadata(given[3], 64, theirs.get_num_sms())
    actual, expected = (x.fp8_fp4_paged_mqa_logits(*given, plan, 192) for x in (deep_gemm, theirs))
    unwritten = torch.arange(192, device="cuda") >= given[3].view(-1, 1)
    testing.assert_scores_close(actual, expected.masked_fill(unwritten, -INF), rtol=2e-3)
