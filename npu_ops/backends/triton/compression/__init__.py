"""The compressor's kernels."""
