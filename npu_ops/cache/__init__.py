"""Paged caches: their pages, codecs, spill and files."""

from npu_ops.cache.kv import KVCache
from npu_ops.cache.pool import CacheUsage, PagedCache
from npu_ops.cache.prefix import PrefixStore

__all__ = ["CacheUsage", "KVCache", "PagedCache", "PrefixStore"]
