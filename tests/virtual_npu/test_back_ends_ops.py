"""Our ops and caches on npu tensors, with the card's refusals on."""

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, compat
from npu_ops._core.samples import SAMPLES, Sampler
from npu_ops.backends import BACKENDS
from npu_ops.cli.comparison import Target, compare

from support.inputs.quantisation import assert_same, every_value
from support.oracles import quantisation as oracle

FP8 = torch.float8_e4m3fn
CARDS = [("A2", "9.0"), ("A3", "9.2"), ("A5", "9.0"), ("A5", "9.2")]


@pytest.mark.parametrize(
    ("name", "card", "cann"),
    [("torch_npu", *each) for each in CARDS] + [("reference", *CARDS[i]) for i in (0, 2)],
)
@pytest.mark.filterwarnings("ignore:npu_ops.lightning_indexer computes every score")
def test_every_op_agrees_with_the_cpu(name, card, cann):
    target, ran = Target(name, "npu"), set()
    with compat.install(card, device=True, cann=cann):
        # The vendor's compressor rounds its entries to 16 bits, so test_back_ends_v4.py has it.
        for op in BACKENDS[name].kernels.keys() - ({"compress"} if target.is_vendor else set()):
            for sample in SAMPLES[op].draw(Sampler(seed=1, finite=target.is_vendor)):
                try:
                    compare(op, sample, target)
                    ran.add(op)
                except BackendUnavailable:
                    assert target.is_vendor
    assert ran >= {"lightning_indexer", "sparse_attention", "indexer_prolog", "write_cache"}


@pytest.mark.parametrize(
    ("dst_type", "name"), [(FP8, "e4m3"), (torch.float8_e5m2, "e5m2"), (290, "hifloat8")]
)
def test_the_reference_writes_and_reads_every_format(chip, dst_type, name):
    x = every_value(torch.float16).view(-1, 128)
    options = {"dst_type": dst_type, "round_mode": "round" if name == "hifloat8" else "rint"}
    codes, scales = npu_ops.npu_dynamic_block_quant(x.npu(), **options, backend="reference")
    expected = oracle.block_quant(x, 1, 128, name)
    assert_same((codes.cpu(), scales.cpu()), expected)
    values = torch.from_numpy(oracle.values(name)[expected[0]].astype("float32") * expected[1])
    actual = npu_ops.block_dequant(codes, scales, dtype=torch.float32).cpu()
    torch.testing.assert_close(actual, values, rtol=0, atol=0, equal_nan=True)


def test_the_reference_takes_packed_slots_of_no_request():
    x, no_lens = torch.ones(3, 1, 8).npu(), torch.zeros(0).int().npu()
    lens = {"query_lens": no_lens, "key_lens": no_lens, "layout": "TND"}
    indices = npu_ops.lightning_indexer(x, x, x[..., 0], **lens, top_k=1, backend="reference")
    assert indices.flatten().tolist() == [-1] * 3


def test_fp8_tokens_are_packed_and_unpacked(chip):
    padded, offsets = torch.arange(8.0).view(2, 2, 2).to(FP8).npu(), torch.tensor([0, 1, 1]).npu()
    packed = npu_ops.pack_tokens(padded, offsets)
    assert packed.cpu().float().tolist() == [[0, 1], [4, 5], [6, 7]]
    unpacked = npu_ops.unpack_tokens(packed, offsets, 2, 2, fill=-3)
    assert unpacked.cpu().float().flatten().tolist() == [0, 1, -3, -3, 4, 5, 6, 7]


@pytest.mark.parametrize("mode", ["none", "int8", "tq4", "tq3"])
def test_a_cache_behaves_as_on_the_cpu_and_never_waits(chip, mode, tmp_path):
    torch.manual_seed(0)
    tokens = torch.randn(3, 11, 2, 40).bfloat16()

    def used(device):
        key, value, query = tokens.to(device)
        cache = npu_ops.KVCache(2, 40, key_mode=mode, value_mode=mode, page_size=4, device=device)
        cache.append(key[:7], value[:7])
        cache.attend(query[:1])
        with compat.trace() as counts:
            other = cache.fork()
            cache.append(key[7:], value[7:], other)
            cache.rollback(4, [(1, 3)], other)
            attended = cache.attend(query[:2], other)
        assert not counts.synchronisations
        cache.save(tmp_path / device)
        loaded = npu_ops.KVCache.load(tmp_path / device, device=device)
        return attended.cpu(), *(each.cpu() for each in loaded.read(other))

    torch.testing.assert_close(used("npu"), used("cpu"))


def test_a_pool_of_fp8_rows(chip):
    rows = torch.arange(20.0).view(10, 2).to(FP8)
    pool = npu_ops.PagedCache({"key": ((2,), FP8)}, page_size=4, device="npu")
    pool.append({"key": rows[:6].npu()})
    other = pool.fork(0)
    pool.append({"key": rows[6:].npu()}, other)
    pool.rollback(4, [(2, 2)], other)
    assert pool.read(other)["key"].cpu().float().equal(rows.float()[[0, 1, 2, 3, 4, 5, 8, 9]])
