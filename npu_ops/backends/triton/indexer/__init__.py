"""The lightning indexer, its prolog and top-k."""
