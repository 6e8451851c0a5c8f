"""DeepSeek-V4 in transformers: its attention on our ops, and its cache."""
