import random

import pytest
import torch

from npu_ops import lightning_indexer_scores, packed_views, write_cache, write_quantised_cache
from npu_ops._core.checks import STORED_DTYPES

from support.inputs.attention import FLOATS, FP8
from support.inputs.indexer import scattered
from support.oracles import writers as writer_oracle


def same_bytes(first, second):
    return torch.equal(*(x.contiguous().flatten().view(torch.uint8) for x in (first, second)))


def random_slots(pick, count):
    slots = pick.sample(range(count), pick.randint(0, count)) + [-1] * pick.randint(0, 2)
    return torch.tensor(
        pick.sample(slots, len(slots)), dtype=pick.choice([torch.int32, torch.long])
    )


def written(cache, slots, rows):
    expected = cache.clone()
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if slot != -1:
            expected[divmod(slot, cache.shape[1])] = row
    return expected


def test_slot_minus_one_is_skipped(backend_on_best_isa):
    cache = torch.zeros(1, 4, 2)
    assert write_cache(cache, [1, -1], torch.ones(2, 2)) is cache
    assert cache[0, :, 0].tolist() == [0, 1, 0, 0]
    write_cache(cache, [-1, -1], torch.full((2, 2), torch.nan))
    assert cache[0, :, 0].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("seed", range(48))
def test_random_writes(backend_on_best_isa, seed):
    pick, dtype = random.Random(seed), STORED_DTYPES[seed % len(STORED_DTYPES)]
    row = pick.choice([(), (5,), (1, 64), (3, 7), (0,)])
    pages, page_size = pick.randint(1, 4), pick.choice([1, 3, 8])
    slots = random_slots(pick, pages * page_size)
    cache, rows = (
        torch.randint(0, 100, (*leading, *row)).to(dtype)
        for leading in ((pages, page_size), slots.shape)
    )
    if seed % 3 == 0 and dtype not in (torch.bool, torch.uint8, torch.int16):
        cache, rows = scattered(cache, pick), scattered(rows, pick)
    expected = written(cache, slots, rows)
    assert same_bytes(write_cache(cache, slots, rows), expected)


@pytest.mark.filterwarnings("ignore:.*rows of up to 2 dimensions")
def test_rows_of_more_dimensions_go_to_the_reference():
    cache, slots, rows = torch.zeros(2, 2, 2, 3, 2), torch.tensor([3]), torch.randn(1, 2, 3, 2)
    expected = written(cache, slots, rows)
    assert torch.equal(write_cache(cache, slots, rows), expected)


def test_rows_may_come_from_the_cache(backend_on_best_isa):
    cache = torch.arange(4.0).view(1, 4, 1)
    write_cache(cache, [1, 2, 3], cache[0, :3])
    assert cache.flatten().tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("seed", range(40))
def test_random_quantised_writes_are_byte_exact(backend, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    code, groups, power_of_two = pick.choice([torch.int8, FP8]), pick.choice([1, 4]), seed % 2 == 0
    heads, width = pick.choice([(), (1,), (3,)]), groups * pick.choice([1, 9, 32, 128, 130])
    slots = random_slots(pick, 12)
    sizes = 10.0 ** torch.randint(-7, 3, (len(slots), *heads, 1))
    rows = (torch.randn(len(slots), *heads, width) * sizes).to(pick.choice(FLOATS))
    cache, scales = torch.ones(3, 4, *heads, width).to(code), torch.ones(3, 4, *heads, groups)
    if seed % 3 == 0:
        cache, scales, rows = (scattered(x, pick) for x in (cache, scales, rows))
    codes, row_scales = writer_oracle.quantised(rows, code, groups, power_of_two)
    expected = written(cache, slots, codes), written(scales, slots, row_scales)
    given = scales[..., 0] if groups == 1 else scales
    assert write_quantised_cache(cache, given, slots, rows, use_ue8m0=power_of_two) is cache
    assert same_bytes(cache, expected[0])
    assert same_bytes(scales, expected[1])


def test_a_zero_row_and_a_nan(backend):
    cache, scales = torch.ones(1, 2, 4).to(FP8), torch.ones(1, 2, 2)
    write_quantised_cache(cache, scales, [0, 1], torch.tensor([[0, 0, 0, 0], [torch.nan, 2, 1, 4]]))
    expected = torch.tensor([[[0, 0, 0, 0], [torch.nan, 448, 112, 448]]])
    torch.testing.assert_close(cache.float(), expected, equal_nan=True)
    assert torch.equal(scales[0], torch.tensor([[1e-4, 1e-4], [2, 4]]) / 448)


@pytest.mark.parametrize("format", ["flashmla", "ascend_mla"])
@pytest.mark.parametrize(("stored_as", "code"), [(torch.uint8, FP8), (torch.int8, torch.int8)])
def test_656_byte_rows_are_written_in_their_format(backend, format, stored_as, code):
    cache = torch.zeros(2, 4, 1, 656, dtype=stored_as)
    latent, rope = torch.randn(1, 1, 512), torch.randn(1, 1, 64).bfloat16()
    views = packed_views(cache, format.upper())
    write_quantised_cache(views.values, views.scales, [6], latent)
    write_cache(views.rope, [6], rope)
    codes, scales, rope = (
        x.view(stored_as) for x in (*writer_oracle.quantised(latent, code, 4), rope)
    )
    row = torch.cat([codes, scales, rope] if format == "flashmla" else [codes, rope, scales], -1)
    assert torch.equal(cache, written(torch.zeros_like(cache), torch.tensor([6]), row))


@pytest.mark.parametrize("page_bytes", [64 * 132, 9000])
def test_a_132_byte_page_holds_all_values_then_all_scales(backend, page_bytes):
    torch.manual_seed(0)
    keys, table = torch.randn(130, 1, 128) * torch.rand(130, 1, 1), torch.tensor([[2, 0, 1]])
    codes, scales = writer_oracle.quantised(keys, FP8)
    expected = torch.full((3, page_bytes), 255, dtype=torch.uint8)
    memory = expected.clone()
    for token in range(130):
        page, offset = expected[table[0, token // 64]], token % 64
        page[128 * offset :][:128] = codes[token, 0].view(torch.uint8)
        page[8192 + 4 * offset :][:4] = scales[token, 0].view(torch.uint8)

    views = packed_views(memory[:, : 64 * 132].view(3, 64, 1, 132), "deepgemm_index")
    slots = (table.T * 64 + torch.arange(64)).flatten()[:130]
    write_quantised_cache(views.values, views.scales, slots, keys)
    assert torch.equal(memory, expected)

    query, weights = torch.randn(1, 1, 4, 128).to(FP8), torch.randn(1, 1, 4)
    paged = lightning_indexer_scores(
        query, views.values, weights, key_scale=views.scales, block_table=table, key_lens=[130]
    )
    unpaged = lightning_indexer_scores(query, codes[None], weights, key_scale=scales[None, ..., 0])
    torch.testing.assert_close(paged[..., :130], unpaged)
