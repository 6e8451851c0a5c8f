import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from npu_ops import ParametersInvalid, lightning_indexer, testing


def test_calls_from_several_python_threads(backend):
    torch.set_num_threads(2)
    # Two shapes, so that threads share some launches and not others.
    indexer_inputs = [
        testing.indexer_inputs([3000 + seed % 2 * 500], heads=16, seed=seed) for seed in range(6)
    ]
    expected = [lightning_indexer(**each, top_k=64) for each in indexer_inputs]
    with ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(lambda each: lightning_indexer(**each, top_k=64), indexer_inputs * 20)
        )
    assert torch.equal(torch.stack(results), torch.stack(expected * 20))


def test_kernels_release_the_gil():
    # Only then can this thread see a result whose first row is written and whose last is not.
    torch.set_num_threads(1)
    problem = testing.indexer_inputs([20_000], 64)
    out = torch.empty(1, 64, 1, 1, dtype=torch.int32)
    rows, seen_half_done = out.view(-1).numpy(), False
    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            rows[:] = -7
            call = pool.submit(lightning_indexer, **problem, top_k=1, out=out)
            while not call.done():
                seen_half_done |= rows[0] != -7 and rows[-1] == -7
            if seen_half_done:
                break
    assert seen_half_done


def test_a_table_that_changes_during_the_call_never_leads_outside_the_cache(isa):
    problem = testing.indexer_inputs([20_000], heads=8, page_size=16)
    table, stop = problem["block_table"].numpy(), threading.Event()

    def scribble():
        while not stop.is_set():
            table[0, -1] = 2**30
            table[0, -1] = 0

    with ThreadPoolExecutor(1) as pool:
        pool.submit(scribble)
        try:
            for _ in range(15):
                try:
                    indices = lightning_indexer(**problem, top_k=4)
                except ParametersInvalid:
                    continue
                assert 0 <= indices.min() <= indices.max() < 20_000
        finally:
            stop.set()
