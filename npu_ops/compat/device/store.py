"""Keeps the store of ranks that meet on loopback off the network.

torch's TCPStore listens on every interface, whatever host it is given, and asks for no password.
"""

import socket
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_LOOPBACK = ("127.0.0.1", "localhost")
_SOCKET_POSITION = 3  # of master_listen_fd, among the arguments after is_master


def register() -> None:
    store = vars(dist)["TCPStore"]
    start = store.__init__

    def start_on_loopback(
        self: Any,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *others: Any,
        **options: Any,
    ) -> None:
        has_socket = len(others) > _SOCKET_POSITION or options.get("master_listen_fd") is not None
        if is_master and host_name in _LOOPBACK and not has_socket:
            # If the port is taken, torch shares this process's server or raises its own error.
            with suppress(OSError):
                listener = socket.create_server(("127.0.0.1", port))
                port = listener.getsockname()[1]
                options["master_listen_fd"] = listener.detach()
        start(self, host_name, port, world_size, is_master, *others, **options)

    store.__init__ = start_on_loopback
