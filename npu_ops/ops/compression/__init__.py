"""DeepSeek-V4's compressor, which pools groups of tokens into cache entries."""
