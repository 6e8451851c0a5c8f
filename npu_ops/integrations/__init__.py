"""Our caches and ops inside other libraries, each of which is an optional extra."""
