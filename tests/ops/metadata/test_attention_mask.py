import random

import pytest
import torch

from npu_ops import BlockSparse, MaskConfig, build_attention_mask, build_decoder_info
from npu_ops.ops.metadata.calls import MASK_TYPES
from npu_ops.ops.metadata.mask_config import DTYPES

from support.oracles import metadata as oracle

pytestmark = pytest.mark.usefixtures("cpu_backend_on_best_isa")


def drawn(matrix):
    return " ".join("".join(str(int(each)) for each in row) for row in matrix.tolist())


@pytest.mark.parametrize(
    ("kind", "options", "rows"),
    [
        ("padding", {}, "1110 1110 1110 0000"),
        ("Causal", {}, "1000 1100 1110 0000"),
        ("sliding_window", {"window": 2}, "1000 1100 0110 0000"),
        ("bidirectional", {}, "1100 1100 1110 0000"),
        ("bidirectional_GLM", {}, "1100 1100 1110 0000"),
    ],
)
def test_worked_examples(kind, options, rows):
    assert drawn(build_attention_mask([3], mask_type=kind, max_q_len=4, **options)[0]) == rows
    info = build_decoder_info([3], max_q_len=4, mask=MaskConfig(kind, **options))
    assert drawn(info.mask[0]) == rows


def test_a_window_counts_the_query_itself():
    mask = build_attention_mask([4], mask_type="sliding_window", window=2)
    assert drawn(mask[0]) == "1000 1100 0110 0011"


def test_queries_are_the_last_of_the_keys():
    assert drawn(build_attention_mask([2], [5])[0]) == "11110 11111"
    assert drawn(build_attention_mask([3], [2])[0]) == "00 10 11"


def test_decoder_info_uses_the_keys_only_if_the_mask_has_their_maximum():
    square, wide = (
        build_decoder_info([2], [5], mask=mask).mask
        for mask in (MaskConfig(), MaskConfig(max_kv_len=6))
    )
    assert (drawn(square[0]), drawn(wide[0])) == ("10 11", "111100 111110")


def test_each_head_has_its_own_stripes():
    per_head, first_head = (
        build_attention_mask(
            [6], mask_type="block_sparse", block_sparse=BlockSparse(2, False, 1, 2, heads)
        )[0]
        for heads in (2, None)
    )
    assert drawn(per_head[0]) == drawn(first_head) == "100000 110000 001000 001100 001110 001111"
    assert drawn(per_head[1]) == "100000 110000 111000 111100 110010 110011"


@pytest.mark.parametrize("kind", MASK_TYPES)
@pytest.mark.parametrize("seed", range(20))
def test_random_batches_in_every_dtype(kind, seed):
    rng = random.Random(seed)
    rows, requests = rng.randrange(12), rng.randrange(1, 4)
    q_lens, kv_lens, columns = [rng.randint(0, rows) for _ in range(requests)], None, rows
    if seed % 2 and "bidirectional" not in kind:
        columns = rng.randrange(20)
        kv_lens = [rng.randint(0, columns) for _ in q_lens]
    rule = {}
    if kind == "sliding_window":
        rule["window"] = rng.choice([1, 2, 5, 2**31 - 1])
    if kind == "block_sparse":
        size, stride = rng.choice([1, 2, 3, 2**31 - 1]), rng.choice([1, 2, 5, 2**31 - 1])
        heads = rng.choice([None, 1, 2, 7])
        rule["block_sparse"] = BlockSparse(size, seed % 3 == 0, rng.randrange(3), stride, heads)

    expected = oracle.mask(kind, q_lens, kv_lens, rows, columns, **rule)
    dtype = DTYPES[seed % len(DTYPES)]
    sizes = {"max_q_len": rows, "max_kv_len": columns if kv_lens else None}
    out = torch.full(expected.shape, 7).to(dtype)
    for given in (None, out):
        mask = build_attention_mask(
            q_lens, kv_lens, mask_type=kind, dtype=dtype, out=given, **sizes, **rule
        )
        assert mask.dtype == dtype
        assert torch.equal(mask.double(), expected.double())
    assert mask is out


def test_a_mask_that_threads_share():
    torch.set_num_threads(3)
    lengths = torch.tensor([700, 0, 701, 13])
    mask = build_attention_mask(lengths, dtype=torch.float32)
    assert torch.equal(
        mask, (torch.arange(701) < lengths[:, None])[:, :, None] * torch.ones(701, 701).tril()
    )


def test_fixed_lengths():
    assert torch.equal(
        build_attention_mask(None, max_q_len=3, batch_size=2), build_attention_mask([3, 3])
    )
    assert torch.equal(
        build_attention_mask(None, [4, 2], max_q_len=1), build_attention_mask([1, 1], [4, 2])
    )


def test_empty_batches_and_sequences():
    assert build_attention_mask([]).shape == (0, 0, 0)
    assert build_attention_mask([], max_q_len=3).shape == (0, 3, 3)
    assert build_attention_mask([0, 0], [2, 0]).shape == (2, 0, 2)
    assert not build_attention_mask([0, 0], max_q_len=2).any()


def test_a_strided_out():
    out = torch.ones(2, 3, 3, dtype=torch.bool).mT
    for _ in range(2):
        assert torch.equal(
            build_attention_mask([3, 1], out=out.fill_(1)), build_attention_mask([3, 1])
        )


def test_torch_attention_takes_it_and_gives_zeros_for_padding():
    query, key = torch.randn(2, 1, 3, 8), torch.randn(2, 1, 5, 8)
    mask = build_attention_mask([3, 1], [5, 2])
    attend = torch.nn.functional.scaled_dot_product_attention
    result = attend(query, key, key, mask[:, None])
    torch.testing.assert_close(
        result[1, :, :1], attend(query[1, :, :1], key[1, :, :2], key[1, :, :2])
    )
    assert not result[1, :, 1:].any()
