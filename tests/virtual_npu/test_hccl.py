import os
import subprocess
import sys
from pathlib import Path

from support import torchrun

# A server that listens on every interface also answers at 127.0.0.2.
STORES = """
import datetime, socket
from torch.distributed import DistNetworkError, TCPStore

def answers(host, port):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0

wait = datetime.timedelta(seconds=30)
stores = [
    TCPStore("127.0.0.1", 0, 1, True),
    TCPStore("localhost", 0, 1, True, wait, True, False),
    TCPStore("127.0.0.1", 0, is_master=True, use_libuv=False),
    TCPStore(host_name="localhost", port=0, is_master=True, multi_tenant=True),
]
for store in stores:
    assert answers("127.0.0.1", store.port) and not answers("127.0.0.2", store.port)
    store.set("key", "value")
    assert TCPStore(store.host, store.port).get("key") == b"value"

shared = TCPStore("localhost", stores[3].port, is_master=True, multi_tenant=True)
assert shared.get("key") == b"value"

own = socket.create_server(("127.0.0.1", 0))
port = own.getsockname()[1]
try:
    TCPStore("127.0.0.1", port, is_master=True)
except DistNetworkError as error:
    print(error)
assert TCPStore("127.0.0.1", port, 1, True, wait, True, False, own.detach()).port == port
"""


def test_two_ranks_under_torchrun():
    done = torchrun.on_two_ranks(Path(__file__).with_name("on_each_rank.py"))
    assert sorted(done.stdout.splitlines()) == ["rank 0 passed", "rank 1 passed"]


def test_a_store_on_loopback_listens_nowhere_else():
    environment = os.environ | torchrun.ENVIRONMENT
    done = subprocess.run(
        [sys.executable, "-c", STORES], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "address already in use" in done.stdout.lower()
