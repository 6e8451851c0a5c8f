"""Tells graph capture, traces and the sync debug mode about launches and host synchronisations."""

from collections.abc import Mapping
from typing import Any

from npu_ops.compat.device import native


class Watcher:
    """It may raise, and the op then does not run."""

    def on_launch(self, op: str, arguments: Mapping[str, Any]) -> None:
        pass

    def on_synchronisation(self, op: str, reason: str) -> None:
        pass


active: list[Watcher] = []


def add(watcher: Watcher) -> None:
    active.append(watcher)
    native.controls.add_watchers(1)


def remove(watcher: Watcher) -> None:
    active.remove(watcher)
    native.controls.add_watchers(-1)


def launched(op: str, arguments: Mapping[str, Any]) -> None:
    for watcher in reversed(active.copy()):
        watcher.on_launch(op, arguments)


def synchronised(op: str, reason: str = "the host waits for the card") -> None:
    for watcher in reversed(active.copy()):
        watcher.on_synchronisation(op, reason)
