"""The lightning indexer, its prolog and top-k. Nothing here reads a tensor's values."""
