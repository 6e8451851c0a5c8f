"""For each op, its cases: functions that raise if a back end and the CPU reference differ."""

from npu_ops.cli.comparisons import cache, decoder, indexer, quantise, sparse
from npu_ops.cli.comparisons.target import Target

CHECKS = indexer.CHECKS | quantise.CHECKS | decoder.CHECKS | cache.CHECKS | sparse.CHECKS

__all__ = ["CHECKS", "Target"]
