"""The sharded indexer on two one-thread gloo ranks, against one rank with all the keys."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import npu_ops
from npu_ops import distributed, testing
from npu_ops.bench.results import Figure, Result
from npu_ops.bench.timing import time_once

KEYS, _RANKS = 1 << 20, 2


def _rank(rank: int, folder: Path, keys: int, seconds: float) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=_RANKS)
    whole = testing.indexer_inputs([keys])
    own = whole | {"block_table": whole["block_table"][:, rank::_RANKS]}
    best, end, more = [math.inf] * 2, time.perf_counter() + seconds, torch.ones(1)
    while more:
        if rank == 0:
            best[0] = min(best[0], time_once(partial(npu_ops.lightning_indexer, **whole)))
        more.fill_(time.perf_counter() < end)
        dist.broadcast(more, 0)  # the ranks start together
        best[1] = min(best[1], time_once(partial(distributed.lightning_indexer, **own)))
    if rank == 0:
        torch.save(best, folder / "times")
    dist.destroy_process_group()


def suite(seconds: float) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), KEYS, seconds), _RANKS)  # type: ignore[attr-defined, no-untyped-call]
        one, two = torch.load(Path(folder, "times"))
    yield Result(
        f"int8, {KEYS // 1024}K keys on two ranks",
        [Figure("speedup", one / two, 1.7)],
        two,
        "one rank",
        one,
    )
