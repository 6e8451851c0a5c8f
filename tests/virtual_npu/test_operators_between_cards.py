"""The expert-parallel operators on two virtual cards, against all the experts in one place."""

import datetime

import pytest
import torch
import torch.distributed as dist
import torch_npu
from torch.nn.functional import silu

from npu_ops import compat
from npu_ops.compat.device.registration import register

EXPERTS, WIDTH, INNER = 4, 1024, 512


def model():
    generator = torch.Generator().manual_seed(0)
    shapes = (EXPERTS, WIDTH, 2 * INNER), (EXPERTS, INNER, WIDTH)
    weights = [torch.randint(-127, 128, x, generator=generator).char() for x in shapes]
    scales = [(torch.rand(x[::2], generator=generator) + 0.5) / 2000 for x in shapes]
    return weights, scales


def batch(rank):
    """The ranks differ in their tokens, and nobody chooses expert 1."""
    generator, tokens = torch.Generator().manual_seed(rank + 1), 5 - 2 * rank
    x = torch.randn(tokens, WIDTH, generator=generator).bfloat16()
    ids = torch.tensor([0, 2, 3])[torch.rand(tokens, 3, generator=generator).argsort()[:, :2]]
    mask = torch.arange(tokens) < tokens - 1
    return x, ids.int(), torch.rand(tokens, 2, generator=generator), mask


def work(rank, folder):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    compat.install("A3", device=True, devices=2)
    register("_C_ascend")
    torch.npu.set_device(rank)
    wait = datetime.timedelta(seconds=60)
    dist.init_process_group("hccl", f"file://{folder}/store", wait, 2, rank)
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    x, ids, probs, mask = (each.npu() for each in batch(rank))
    (up, down), scales = ([y[2 * rank : 2 * rank + 2].npu() for y in each] for each in model())
    floats = [(w * s[:, None]).bfloat16() for w, s in zip((up, down), scales, strict=True)]
    shared = {"group_ep": name, "ep_world_size": 2, "ep_rank_id": rank, "moe_expert_num": EXPERTS}
    shared |= {"expert_ids": ids, "x_active_mask": mask, "global_bs": 10}
    results = {}
    for quant_mode in (0, 2):
        rows, row_scales, assist, counts, ends, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
            x, quant_mode=quant_mode, **shared
        )
        rows = (rows * row_scales[:, None]).bfloat16() if quant_mode else rows
        groups = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
        [rows] = torch_npu.npu_grouped_matmul([rows], floats[:1], **groups)
        [rows] = torch_npu.npu_grouped_matmul([torch_npu.npu_swiglu(rows)], floats[1:], **groups)
        bookkeeping = {"assist_info_for_combine": assist, "ep_send_counts": ends}
        y = torch_npu.npu_moe_distribute_combine_v2(
            rows, expert_scales=probs, shared_expert_x=x, **bookkeeping, **shared
        )
        results[f"quant_mode {quant_mode}"] = y.float() - x, counts
    for label, weights in (("int8", (up, down)), ("bfloat16", floats)):
        given = [weights[0]], scales[:1], [*weights[1]], [*scales[1]]
        results[f"decode, {label}"] = torch.ops._C_ascend.dispatch_gmm_combine_decode(
            x, ids, *given, probs, None, mask, name, 2, rank, EXPERTS
        )
    bits = [[torch_npu.npu_trans_quant_param(each)] for each in scales]
    outputs = torch.empty_like(x), torch.empty(2, dtype=torch.int32, device="npu")
    unused = [probs], [probs]
    results["ffn"] = torch.ops._C_ascend.dispatch_ffn_combine(
        x, [up], [down], ids, *bits, *unused, probs, name, 64, *outputs, mask
    )
    torch.save({key: [y.cpu() for y in each] for key, each in results.items()}, folder / f"{rank}")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cards")
    torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
    return [torch.load(folder / f"{rank}") for rank in range(2)]


@pytest.mark.parametrize(
    "form", ["quant_mode 0", "quant_mode 2", "decode, int8", "decode, bfloat16", "ffn"]
)
def test_each_token_gets_its_experts_weighted_sum(results, form):
    up, down = (w * s[:, None] for w, s in zip(*model(), strict=True))
    chosen = [e for _, ids, _, mask in map(batch, (0, 1)) for e in ids[mask].flatten().tolist()]
    for rank in range(2):
        (x, ids, probs, mask), (y, counts) = batch(rank), results[rank][form]
        hidden = x.float() @ up
        every = (silu(hidden[..., :INNER]) * hidden[..., INNER:]) @ down
        expected = (every[ids, torch.arange(len(x))[:, None]] * probs[..., None]).sum(1)
        torch.testing.assert_close(
            y.float(), expected * mask[:, None], rtol=0, atol=0.03 * expected.abs().max()
        )
        assert counts.tolist() == [chosen.count(2 * rank), chosen.count(2 * rank + 1)]


def test_a3_refuses_narrow_tokens_before_it_waits_for_other_cards():
    x, ids, *_ = (each.npu() for each in batch(0))
    with compat.install("A3"), pytest.raises(RuntimeError, match="channels: expected 1024 to 8192"):
        torch_npu.npu_moe_distribute_dispatch_v2(x[:, :512], ids, "unknown", 2, 0, EXPERTS)
