"""Attention to rows of 512 channels on Hopper, in Triton's Gluon dialect.

A *job* is 64 heads of one query. A program takes jobs in turn, and its warps have three roles,
which work on different tiles of 64 rows at the same time:

- the loader gathers a tile's rows, and dequantises them;
- the softmax warps multiply the query by them, and turn the logits into weights;
- the summing warps multiply the weights by the same rows, and hold the output in registers.

A buffer in shared memory holds half of a tile's channels. Half of the query stays in registers,
which makes room for a fifth buffer, or else for the codes that wait to be dequantised.
"""
