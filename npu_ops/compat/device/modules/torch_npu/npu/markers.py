"""Markers for the vendor's profiler. As on a card that is not being profiled, they do nothing."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F")


class mstx:
    @staticmethod
    def mark(message: str, stream: object = None, domain: str = "default") -> None:
        pass

    @staticmethod
    def range_start(message: str, stream: object = None, domain: str = "default") -> int:
        return 0

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        pass

    @staticmethod
    def mstx_range(
        message: str, stream: object = None, domain: str = "default"
    ) -> Callable[[F], F]:
        return lambda function: function
