from typing import Literal, NamedTuple


class Figure(NamedTuple):
    name: Literal[
        "speedup",
        "share_of_limit",
        "bytes_per_key",
        "times_a_copy",
        "time_ratio",
        "relative_mse",
        "mib_over_budget",
        "extra_mib",
        "overlap",
        "tflops",
        "share_of_all_live",
        "modelled_cycles",
    ]
    value: float
    target: float | None = None
    aim: float | None = None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        if self.name not in ("speedup", "share_of_limit"):
            return self.value <= self.target
        return self.value >= self.target


class Result(NamedTuple):
    work: str
    figures: list[Figure]
    seconds: float | None = None
    peer: str | None = None
    peer_seconds: float | None = None
