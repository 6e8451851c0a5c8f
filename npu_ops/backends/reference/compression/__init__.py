"""The reference of DeepSeek-V4's compressor."""
