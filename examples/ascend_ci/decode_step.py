"""Inference code for Ascend. It knows nothing of npu_ops, and cannot be imported without CANN."""

from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor

PAGE_SIZE, WIDTH = 128, 128


class IndexCache:
    """The indexer's quantised keys, on pages."""

    def __init__(self, pages: int, code: torch.dtype) -> None:
        self.keys = torch.zeros(pages, PAGE_SIZE, 1, WIDTH, dtype=code, device="npu")
        self.scales = torch.zeros(pages, PAGE_SIZE, 1, dtype=torch.float16, device="npu")

    def write(self, keys: Tensor, slots: Tensor) -> None:
        """Store keys [T, WIDTH] in slots [T]. A slot of -1 marks a padding token."""
        codes, scales = torch_npu.npu_dynamic_quant(keys, dst_type=self.keys.dtype)
        torch_npu.npu_scatter_nd_update_(self.keys.view(-1, WIDTH), slots[:, None], codes)
        torch_npu.npu_scatter_nd_update_(self.scales.view(-1), slots[:, None], scales.half())

    def select(
        self, query: Tensor, weights: Tensor, key_lens: Tensor, table: Tensor, count: int
    ) -> Tensor:
        """Return the best `count` positions for one new token [B, heads, WIDTH] of each request."""
        codes, scales = torch_npu.npu_dynamic_quant(query, dst_type=self.keys.dtype)
        query_ends = torch.arange(1, len(query) + 1, dtype=torch.int32, device="npu")
        indices: Tensor = torch.ops.npu.npu_quant_lightning_indexer(
            codes,
            self.keys,
            weights.half(),
            scales.half(),
            self.scales,
            query_quant_mode=0,
            key_quant_mode=0,
            actual_seq_lengths_query=query_ends,
            actual_seq_lengths_key=key_lens,
            block_table=table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=count,
        )
        return indices[:, 0]


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Put a step in a graph. Its inputs must then be updated in place."""
    graph = torch_npu.npu.NPUGraph()
    with torch_npu.npu.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
