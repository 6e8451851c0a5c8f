"""The virtual NPU: an `npu` device whose memory is host memory."""
