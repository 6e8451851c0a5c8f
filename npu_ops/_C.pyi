from collections.abc import Sequence

from torch import Tensor

compiler: str

class OutOfRange(ValueError): ...

class Launch:
    def __init__(
        self,
        kernel: str,
        tensors: tuple[Tensor | None, ...],
        options: tuple[float, ...],
        isa: str,
        /,
    ) -> None: ...
    def run(self, addresses: Sequence[int], threads: int, /) -> None: ...

def instruction_sets() -> list[tuple[str, bool]]: ...
def inspect(arguments: tuple[object, ...], written: int, /) -> tuple[bytes, list[int]] | None: ...
def run_at_limit(like: Tensor, rounds: int, isa: str, /) -> int: ...
