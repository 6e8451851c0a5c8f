"""Adapters for the indexer and its prolog."""
