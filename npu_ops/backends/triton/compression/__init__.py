"""The compressor, which pools groups of tokens into the entries of a cache."""
