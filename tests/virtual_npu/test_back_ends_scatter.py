"""Cache writes on each chip and CANN: in place whatever the gaps, and never outside the cache."""

import pytest
import torch
import torch_npu

import npu_ops
from npu_ops import compat
from npu_ops.backends.ascend.chips import CANN_VERSIONS

VIEWS = {
    "whole": lambda x: x,
    "an offset": lambda x: x[1:],
    "gaps between rows": lambda x: x[..., 2:8],
    "gaps between pages": lambda x: x[:, :3],
    "both": lambda x: x[1:, 1:, :, 3:7],
    "one number a row": lambda x: x[..., 0, 5],
    "interleaved pages": lambda x: x.transpose(0, 1),
}
SLOTS = [5, -1, 0], [-1, -1], [3, -2, 2**31 - 1, 16], [*[-1] * 20, 1]


@pytest.fixture(params=CANN_VERSIONS)
def card(request, chip, monkeypatch):
    """The emulated operators let these mistakes pass, and a card does not."""

    def by_index(target, indices, updates):
        given.append(indices)
        assert target.is_contiguous() or (chip, request.param) != ("A5", "9.0")
        return real[0](target, indices, updates)

    def by_slot(*tensors, **options):
        assert all(x.is_contiguous() for x in tensors)
        assert len(tensors[4]) <= tensors[2].shape[:2].numel()
        return real[1](*tensors, **options)

    given = []
    real = torch_npu.npu_scatter_nd_update_, torch_npu.npu_scatter_pa_kv_cache
    monkeypatch.setattr(torch_npu, "npu_scatter_nd_update_", by_index)
    monkeypatch.setattr(torch_npu, "npu_scatter_pa_kv_cache", by_slot)
    with compat.install(chip, device=True, cann=request.param):
        yield
    assert chip == "A5" or all(x.min() >= 0 for x in given)


@pytest.mark.parametrize("name", VIEWS)
def test_only_the_named_rows_change(card, name):
    dtypes = torch.bfloat16, torch.int32, torch.uint8, torch.float32
    for slots, dtype, index in zip(SLOTS, dtypes, [torch.int32, torch.int64] * 2, strict=True):
        expected = torch.arange(160).view(4, 4, 1, 10).to(dtype)
        whole, view = expected.npu(), VIEWS[name](expected)
        rows = torch.randint(200, 250, (len(slots), *view.shape[2:])).to(dtype)
        for slot, row in zip(slots, rows, strict=True):
            if 0 <= slot < view.shape[:2].numel():
                view[divmod(slot, view.shape[1])] = row
        given = VIEWS[name](whole), torch.tensor(slots, dtype=index).npu(), rows.npu()
        with compat.trace() as counts:
            npu_ops.write_cache(*given, backend="torch_npu")
        assert torch.equal(whole.cpu(), expected), slots
        assert not counts.strided_copies + counts.synchronisations + counts.ai_cpu_ops


def test_a_cache_whose_rows_have_gaps_is_refused():
    cache, rows = torch.zeros(2, 2, 8).npu()[..., ::2], torch.ones(1, 4).npu()
    with pytest.raises(npu_ops.BackendUnavailable, match="rows to be contiguous"):
        npu_ops.write_cache(cache, [0], rows, backend="torch_npu")
