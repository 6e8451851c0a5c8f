"""The compressor: its entries, its state, and what it refuses."""

import random

import pytest
import torch

import npu_ops
from npu_ops import PackedViews

from support.errors import refused
from support.inputs.indexer import scattered
from support.oracles import deepseek_v4 as oracle


class Compressor:
    """Requests of random tokens, with shuffled pages for all of them."""

    def __init__(self, lengths, width=32, ratio=4, series=2, pairs=4, dtype=torch.float32, page=3):
        self.ratio, self.page, self.options = ratio, page, {}
        self.tokens = [(torch.randn(2, n, series * width) * 2).to(dtype) for n in lengths]
        self.parameters = torch.randn(ratio, series * width), torch.randn(width), torch.rand(pairs)
        pages = max(lengths) // page + 1
        self.table = (1 + torch.randperm(len(lengths) * pages)).view(len(lengths), pages).int()
        self.state = torch.full((self.table.numel() + 1, page, 2 * series * width), torch.nan)
        self.cache = torch.full((self.table.numel() + 1, page, 1, width), torch.nan)

    def arguments(self, starts, ends, packed=True):
        new = [x[:, a:b] for x, a, b in zip(self.tokens, starts, ends, strict=True)]
        counts = [x.shape[1] for x in new]
        if packed:
            values, logits = torch.cat(new, 1)
        else:
            padded = [torch.nn.functional.pad(x, (0, 0, 0, max(counts) - x.shape[1])) for x in new]
            values, logits = torch.stack(padded, 1)
        names = "cache", "state", "values", "logits", "position_bias", "norm_weight", "inv_freq"
        given = dict(
            zip(names, (self.cache, self.state, values, logits, *self.parameters), strict=True)
        )
        given |= {"block_table": self.table, "state_table": self.table, **self.options}
        return given | {"key_lens": torch.tensor(ends), "query_lens": torch.tensor(counts)}

    def add(self, starts, ends, packed=True, **changes):
        npu_ops.compress(**self.arguments(starts, ends, packed) | changes)

    def found(self, request=0):
        rows = oracle.decoded(self.cache)[self.table[request].long()].flatten(0, 2)
        return rows[: self.tokens[request].shape[1] // self.ratio]

    def expected(self, request=0):
        return oracle.entries(*self.tokens[request], *self.parameters, **self.options)

    def check(self):
        for request in range(len(self.tokens)):
            torch.testing.assert_close(
                self.found(request), self.expected(request), rtol=1e-4, atol=1e-4
            )
        entries = sum(x.shape[1] // self.ratio for x in self.tokens)
        assert int(self.cache[..., 0].isfinite().sum()) == entries
        assert self.state[0].isnan().all()


@pytest.mark.parametrize(
    ("width", "ratio", "series", "tokens"), [(512, 4, 2, 14), (512, 128, 1, 260), (128, 4, 2, 21)]
)
def test_the_models_three_compressors(backend, width, ratio, series, tokens):
    torch.manual_seed(width + ratio)
    compressor = Compressor([tokens], width, ratio, series, 32, torch.bfloat16, page=16)
    compressor.options = {"hadamard": width == 128}
    compressor.add([0], [tokens - 9])
    compressor.add([tokens - 9], [tokens])
    compressor.check()


@pytest.mark.parametrize("seed", range(30))
def test_any_split_gives_the_same_entries(backend, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(pick.randint(1, 3))
    width, ratio = pick.choice([2, 19, 32, 64]), pick.choice([1, 2, 3, 4, 11])
    lengths = [pick.randint(0, 3 * ratio + 2) for _ in range(pick.randint(1, 3))]
    dtype = pick.choice([torch.float32, torch.bfloat16, torch.float16])
    shape = width, ratio, pick.randint(1, 2), pick.randint(0, width // 2), dtype, pick.randint(1, 9)
    compressor = Compressor(lengths, *shape)
    compressor.options = {"eps": pick.choice([1e-6, 0.5])}
    compressor.add([0] * len(lengths), lengths)
    compressor.check()

    whole = compressor.cache.clone()
    compressor.cache.fill_(torch.nan)
    compressor.state = scattered(compressor.state.fill_(torch.nan), pick)
    cuts = [[0, *sorted(pick.randint(0, n) for _ in range(2)), n] for n in lengths]
    for step in range(3):
        starts, ends = ([each[i] for each in cuts] for i in (step, step + 1))
        given = compressor.arguments(starts, ends, packed=pick.random() < 0.5)
        names = "values", "logits", "position_bias", "norm_weight", "inv_freq"
        npu_ops.compress(**given | {x: scattered(given[x], pick) for x in pick.sample(names, 2)})
    exact = {} if backend in ("reference", "triton") else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(compressor.cache, whole, equal_nan=True, **exact)


@pytest.mark.too_large_to_interpret
@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_prompt_is_shared_among_threads(backend_on_best_isa, threads):
    torch.set_num_threads(threads)
    compressor = Compressor([700, 301], width=128, page=64)
    compressor.add([0, 0], [3, 1])
    compressor.add([3, 1], [700, 301])
    compressor.check()


def test_rollback_forgets_the_rejected_tokens(backend_on_best_isa):
    compressor = Compressor([17])
    kept = compressor.tokens[0].clone()
    compressor.tokens[0][:, 6:] = 99
    compressor.add([0], [15])
    compressor.tokens = [kept]
    compressor.add([6], [17])
    compressor.check()


def test_only_the_unfinished_entry_needs_state(backend_on_best_isa):
    """The second call also writes its last tokens to the page that it reads its first from."""
    compressor = Compressor([28], page=4)
    compressor.add([0], [9], state_table=[[0, 1, 2]])
    compressor.add([9], [24], state_table=[[-1, 1, 2, 0, 0, 1]])
    compressor.add([24], [28], state_table=[[0, 0, 0, 0, 0, 1, 2]])
    compressor.check()
    assert compressor.state[3:].isnan().all()


def test_the_state_holds_the_values_and_then_the_biased_logits(backend_on_best_isa):
    compressor = Compressor([6])
    compressor.add([0], [6])
    values, logits = compressor.tokens[0]
    expected = torch.cat([values, logits + compressor.parameters[0][[0, 1, 2, 3, 0, 1]]], 1)
    assert torch.equal(compressor.state[compressor.table[0].long()].flatten(0, 1)[:6], expected)


def test_rope_is_exact_far_into_a_context(backend):
    compressor, start = Compressor([4], series=1, pairs=16, page=4), 1 << 20
    tables = torch.ones(1, start // 4 + 1, dtype=torch.int32)
    compressor.add([0], [4], key_lens=[start + 4], state_table=tables, block_table=tables)
    plain = oracle.entries(*compressor.tokens[0], *compressor.parameters[:2], torch.zeros(0))
    angles = (start * compressor.parameters[2]).double()[None]
    expected = oracle.rotated(plain[None], angles.cos(), angles.sin(), True, True, False)
    torch.testing.assert_close(compressor.cache[1, 0].double(), expected[0], rtol=1e-4, atol=1e-4)


def test_huge_and_infinite_logits(backend):
    compressor = Compressor([12], ratio=12, series=1)
    compressor.tokens[0][1] *= 1e4
    compressor.tokens[0][1, :9] = -torch.inf
    compressor.add([0], [12])
    compressor.check()
    compressor.tokens[0][1, 10, 3] = torch.nan
    compressor.add([0], [12])
    assert compressor.found().isnan().all()


@pytest.mark.parametrize("format", ["flashmla_v4", "ascend_v4", "mxfp4_index", "deepgemm_index"])
def test_a_packed_cache_gets_what_its_writer_makes_of_the_entries(backend, format):
    torch.manual_seed(0)
    size = {"flashmla_v4": 584, "ascend_v4": 640, "mxfp4_index": 68, "deepgemm_index": 132}[format]
    compressor = Compressor([9], width=512 if size > 512 else 128, pairs=32)
    compressor.add([0], [9])
    actual, expected = torch.zeros(2, *compressor.cache.shape[:3], size, dtype=torch.uint8)
    slots = compressor.table[0, 0] * 3 + torch.arange(2)
    rows = compressor.found().float()[:, None]
    npu_ops.write_packed_cache(npu_ops.packed_views(expected, format), slots, rows, use_ue8m0=True)
    compressor.add([0], [9], cache=npu_ops.packed_views(actual, format), use_ue8m0=True)
    assert expected.any()
    assert torch.equal(actual, expected)


ones = torch.ones


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_lens": [13]}, "key_lens[0]: expected a length from 0 to 12, which state_table...13"),
        ({"key_lens": [-1]}, "key_lens[0]...got -1"),
        ({"key_lens": [2**40]}, "key_lens[0]...got 1099511627776"),
        ({"key_lens": [3]}, "key_lens[0]: expected a length that counts the new tokens, got 3"),
        ({"key_lens": [9, 9]}, "key_lens: expected shape [1], got [2]"),
        ({"query_lens": [5]}, "query_lens[0]: expected a length from 0 to 4, got 5"),
        ({"query_lens": None}, "query_lens: expected each request's length"),
        ({"block_table": [[]]}, "key_lens[0]...from 0 to 3, which block_table spans, got 9"),
        ({"block_table": [[5]]}, "block_table[0, 0]: expected a page id from 0 to 4...got 5"),
        ({"block_table": [[-1]]}, "block_table[0, 0]...got -1"),
        ({"state_table": [[0, 2, 3, 4]]}, "state_table[0, 0]: expected a page id from 1 to 4...0"),
        ({"state_table": [[1, 2, -1, 4]]}, "state_table[0, 2]...got -1"),
        ({"state_table": [[1, 2, 5, 4]]}, "state_table[0, 2]...got 5"),
        ({"state_table": [1, 2, 3, 4]}, "state_table: expected shape [1, pages], got [4]"),
        ({"state": ones(5, 3, 64)}, "state: expected shape [5, 3, 128], got [5, 3, 64]"),
        ({"state": ones(5, 3, 128).half()}, "state: expected dtype torch.float32"),
        ({"state": ones(128).expand(5, 3, 128)}, "state: expected a tensor whose elements do not"),
        ({"values": ones(4, 32)}, "values: expected shape [4, 64], got [4, 32]"),
        ({"values": ones(64)}, "values: expected shape [B, S, 64] or [T, 64]"),
        ({"logits": ones(3, 64)}, "logits: expected shape [4, 64]"),
        ({"position_bias": ones(4, 96)}, "position_bias: expected 32 or 64 columns...got 96"),
        ({"position_bias": ones(0, 64)}, "position_bias: expected 1 to 65536 rows"),
        ({"norm_weight": ones(64)}, "norm_weight: expected shape [32], got [64]"),
        ({"inv_freq": ones(17)}, "inv_freq: expected 0 to 16 pairs of channels, got 17"),
        ({"eps": -1.0}, "eps: expected a finite number of 0 or more"),
        ({"cache": ones(5, 3, 2, 32)}, "cache: expected 1 head, got 2"),
        ({"cache": PackedViews(ones(5, 3, 1, 32).char(), ones(5, 3), None)}, "cache.scales"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(backend_on_best_isa, change, message):
    compressor = Compressor([9])
    with refused(message):
        compressor.add([5], [9], **change)
    assert compressor.state.isnan().all()
    assert compressor.cache.isnan().all()


def test_a_page_for_state_that_is_only_kept_must_exist_too(backend_on_best_isa):
    with refused("state_table[0, 0]: expected a page id below 5, or 0 for a page...got 5"):
        Compressor([11]).add([0], [11], state_table=[[5, 2, 3, 4]])


def test_hadamard_needs_a_power_of_two():
    with refused("cache: expected a power of two of channels, for hadamard, got 24"):
        Compressor([4], width=24).add([0], [4], hadamard=True)
