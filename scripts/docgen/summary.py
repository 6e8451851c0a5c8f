"""The headline figures, and the list of cases in which an alternative is faster."""

import re

from npu_ops.bench.results import rounded

from docgen import measurements
from docgen.tables import table

# Each has a label, a suite, and a pattern for the cases that it covers.
_HEADLINES = {
    "cpu": (
        (
            "The int8 indexer: 64 heads, the top 2048 of 1K to 128K keys",
            "lightning_indexer",
            r"int8, (1024|4096|32768|131072) keys",
        ),
        ("The top 2048 of 128K scores", "topk", r"131072 scores, normal"),
        (
            "Sparse attention: 128 heads, 2048 bfloat16 rows",
            "sparse_attention",
            r"128 heads, bfloat16 rows",
        ),
        ("fp8 quantisation of 4096 x 7168 values", "per_token_quant", r"fp8, 4096 x 7168"),
        (
            "A patched DeepSeek-V3.2 layer with 16 heads: a decode step at 128K tokens",
            "patch",
            r"a decode step at 128K, (float32|int8) index",
        ),
        (
            "DeepSeek-V4's attention: 64 or 128 heads, 640 to 1152 bfloat16 rows",
            "compressed_attention",
            r".* bfloat16 rows",
        ),
        (
            "A patched DeepSeek-V4 layer with 16 heads: a decode step at 128K tokens",
            "patch_v4",
            r"a narrow layer's step at 128K, (float|int8) index",
        ),
    ),
    "triton": (
        (
            "The fp8 indexer with fast rounding: 32 or 64 heads, the top 2048 of 4K to 128K keys",
            "lightning_indexer",
            r"(?!.*MXFP4).*, fast",
        ),
        ("The top 2048 of 4K to 128K scores, unsorted", "topk", r".*"),
        ("Sparse attention: 64 or 128 heads, 2048 rows", "sparse_attention", r".* rows"),
        (
            "DeepSeek-V4's attention: 64 or 128 heads, 640 or 1152 rows",
            "compressed_attention",
            r".* rows",
        ),
        ("fp8 quantisation of 16384 x 7168 values", "per_token_quant", r".*"),
    ),
}


def headlines(backend: str) -> str:
    found = [x for x in measurements.against_the_fastest() if x.backend == backend]
    machines = list(dict.fromkeys(x.machine for x in found if "forced" not in x.machine))
    rows = []
    for label, op, pattern in _HEADLINES[backend]:
        cases = [x for x in found if x.op == op and re.fullmatch(pattern, x.result.work)]
        if cases:
            ranges = (_range([x.speedup for x in cases if x.machine == name]) for name in machines)
            # A CPU's baseline is always PyTorch or NumPy. After a comma comes a library's mode.
            libraries = {x.result.baseline.partition(",")[0] for x in cases if backend != "cpu"}
            rows.append((label, ", ".join(sorted(libraries)), *ranges))
    return table(("work", "baseline", *machines), rows)


def _range(speedups: list[float]) -> str:
    ends = sorted({min(speedups), max(speedups)}) if speedups else ()
    return " to ".join(f"{rounded(x)}x" for x in ends)


def slower() -> str:
    rows = [
        (f"`{x.op}`", x.result.work, x.machine, x.result.baseline or "", f"{rounded(x.speedup)}x")
        for x in measurements.against_the_fastest()
        if x.speedup < 1
    ]
    return table(("op", "case", "machine", "baseline", "our speed"), rows)
