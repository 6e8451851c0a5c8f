"""Starts two ranks under torchrun. On the virtual NPU, their store listens on loopback alone."""

import os
import subprocess
import sys

# RES_OPTIONS turns off DNS, where torch's store would ask for the name of its own address.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}


def on_two_ranks(*script):
    options = ["--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *script]
    done = subprocess.run(
        command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done
