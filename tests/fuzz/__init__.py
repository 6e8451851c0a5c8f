"""Seeded fuzzers. Each has `run(seed)`, which raises on a fault and says what came of the input."""
