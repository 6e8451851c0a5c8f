"""Seeded random shapes, strides and corrupt tables."""

import random as random_module

import pytest
import torch

from npu_ops import ParametersInvalid, lightning_indexer

from support.inputs.indexer import (
    KINDS,
    LAYOUTS,
    assert_matches_oracle,
    is_exact,
    random_requests,
    scattered,
    stored,
)


def random_problem(random, page_sizes):
    dtype, rounding = random.choice(KINDS)
    count = random.randint(1, 4)
    requests = random_requests(
        [
            random.choice([0, 1, random.randint(2, 70), random.randint(70, 700)])
            for _ in range(count)
        ],
        [random.choice([0, 1, 1, 2, random.randint(3, 20)]) for _ in range(count)],
        random.choice([1, 3, 4, 17, 33, random.randint(1, 70)]),
        random.choice([1, 16, 64, random.randint(1, 140)]),
        dtype,
        factors=random.choice([torch.float32, torch.float16, torch.bfloat16]),
        seed=random.getrandbits(32),
    )
    if random.random() < 0.3:
        for request in requests:
            request.ranges = torch.randint(0, len(request.key) + 9, (len(request.query), 2))
    arguments = stored(
        requests,
        random.choice(LAYOUTS),
        random.choice(page_sizes),
        spare=random.choice([0, 0, 3]),
        index_dtype=random.choice([torch.int32, torch.int64]),
    )
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and random.random() < 0.4:
            arguments[name] = scattered(value, random)
    return requests, arguments, rounding


@pytest.mark.parametrize("seed", range(120))
def test_random_problems_match_the_oracle(backend, seed):
    random = random_module.Random(seed)
    requests, arguments, rounding = random_problem(random, [None, None, 1, 5, 16, 128])
    torch.set_num_threads(random.randint(1, 3))
    assert_matches_oracle(
        requests,
        arguments,
        exact=is_exact(backend, arguments["query"].dtype),
        top_k=random.choice([1, 7, 64, 800]),
        causal=random.random() < 0.7,
        rounding=rounding,
        in_order=random.random() < 0.7,
    )


def first_fault(arguments):
    """The name of the argument that makes a paged call illegal, or None."""
    pages, page_size = arguments["key"].shape[:2]
    table, lens = arguments["block_table"].tolist(), arguments["key_lens"].tolist()
    if any(not 0 <= length <= len(table[0]) * page_size for length in lens):
        return "key_lens"
    used = [row[: -(-length // page_size)] for row, length in zip(table, lens, strict=True)]
    return None if all(0 <= page < pages for row in used for page in row) else "block_table"


@pytest.mark.parametrize("seed", range(40))
def test_corrupt_tables_and_lengths_raise_exactly_when_used(backend, seed):
    random = random_module.Random(seed)
    _, clean, _ = random_problem(random, [1, 5, 16, 128])
    out = lightning_indexer(**clean, top_k=8)
    for _ in range(10):
        name = random.choice(
            ["block_table", "key_lens"] if clean["block_table"].numel() else ["key_lens"]
        )
        corrupt = clean[name].clone(memory_format=torch.contiguous_format)
        extreme = torch.iinfo(corrupt.dtype)
        values = [-1, extreme.min, extreme.max, len(clean["key"]), random.randint(0, 800)]
        corrupt.view(-1)[random.randrange(corrupt.numel())] = random.choice(values)
        arguments = clean | {name: corrupt, "top_k": 8, "out": out.fill_(77777)}
        if fault := first_fault(arguments):
            with pytest.raises(ParametersInvalid, match=fault):
                lightning_indexer(**arguments)
            assert (out == 77777).all()
        else:
            lightning_indexer(**arguments)
            assert out.numel() == 0 or -1 <= out.min() <= out.max() < arguments["key_lens"].max()
