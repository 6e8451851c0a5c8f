"""How a forward pass grows a V4 pool. Padding is not stored, so the lengths may differ."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache.undo import UndoLog, assign
from npu_ops.integrations.transformers.pooled_cache import _Steps


class Span(NamedTuple):
    """A pass's new tokens. `first` and `tokens` count padding, as transformers does."""

    first: int
    tokens: int
    starts: list[int]  # each sequence's length before the pass
    ends: list[int]
    counts: Tensor | None  # on the CPU, the real tokens before each position; None if all are real


class Steps(_Steps):
    span = Span(0, 0, [], [], None)  # of the latest pass
    mask: Tensor | None = None  # the counts that the next pass comes with
    _counts: Tensor | None = None  # as in a span, for the tokens that the pool holds

    @property
    def seen(self) -> int:
        """The tokens so far, with their padding."""
        return self.pool.length() if self._counts is None else self._counts.shape[1] - 1

    def shorten(self, log: UndoLog, length: int) -> None:
        pool, counts = self.pool, self._counts
        ends = {seq: min(length, pool.length(seq)) for seq in pool.seqs}
        if counts is not None and length < self.seen:
            real = counts[:, length].tolist()
            ends |= {seq: min(ends[seq], end) for seq, end in enumerate(real) if seq in ends}
            self._keep_counts(log, counts[:, : length + 1])
        for seq, end in ends.items():
            pool._check_reach("tokens_to_remove", seq, end)
            pool._set_length(log, seq, end)

    def forget_padding(self, log: UndoLog) -> None:
        self._keep_counts(log, None)

    def select(self, log: UndoLog, rows: list[int]) -> None:
        """Make row i a fork of what `rows[i]` was."""
        self.pool._rearrange(log, rows)
        if self._counts is not None:
            self._keep_counts(log, self._counts[rows])

    def _keep_counts(self, log: UndoLog, counts: Tensor | None) -> None:
        assign(log, self, "_counts", _if_padded(counts))

    def _finish(self, log: UndoLog) -> None:
        for seq, end in enumerate(self.span.ends):
            self.pool._set_length(log, seq, end)
        assign(log, self, "_counts", self.span.counts)

    def _begin(self, log: UndoLog, rows: int, first: int, tokens: int) -> None:
        pool, span = self.pool, _read_mask(self.mask, rows, first, tokens)
        held = {seq: length for seq in pool.seqs if (length := pool.length(seq))}
        if held != {seq: start for seq, start in enumerate(span.starts) if start}:
            expected = f"sequences 0 to {rows - 1} of the lengths {span.starts}"
            checks.refuse("cache", f"{expected}, like the batch and its attention_mask", held)
        for seq in pool.seqs:
            if seq >= rows:
                pool._free(log, seq)
        for seq, (start, end) in enumerate(zip(span.starts, span.ends, strict=True)):
            pool._claim_next(log, seq, end - start, "input_ids")
        for group in pool._groups:  # the vendor's compressor takes no empty cache
            group.reserve(log, 1, pool._groups)
        self.span, self._span = span, (rows, first, tokens)
        assign(log, self, "_waiting", set(range(self._layers)))


def _read_mask(counts: Tensor | None, rows: int, first: int, tokens: int) -> Span:
    if counts is not None:
        if counts.ndim == 1:
            checks.refuse("attention_mask", "a padded batch", "packed sequences (cu_seq_lens_q)")
        shape = rows, first + tokens + 1
        checks.check_tensor("attention_mask", counts, shape, checks.INDEX_DTYPES, counts.device)
        counts = _if_padded(counts.to("cpu", torch.int64))
    if counts is None:
        return Span(first, tokens, [first] * rows, [first + tokens] * rows, None)
    return Span(first, tokens, counts[:, first].tolist(), counts[:, -1].tolist(), counts)


def _if_padded(counts: Tensor | None) -> Tensor | None:
    if counts is None or all(real == counts.shape[1] - 1 for real in counts[:, -1].tolist()):
        return None
    return counts
