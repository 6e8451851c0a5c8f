"""Damages a saved cache. Loading must raise CacheFileError, or give a cache that works."""

import json
import random
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from npu_ops import CacheFileError, CacheFull, KVCache, PagedCache
from npu_ops.cache.files import _checksum

VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    7,
    2**20,
    2**28,
    2**31 - 1,
    2**31,
    2**63,
    10**30,
    1.5,
    float("nan"),
]
VALUES += [
    "",
    "int8",
    "tq3",
    "none",
    "float64",
    "complex64",
    "Tensor",
    "\ud800",
    [],
    {},
    [0],
    [[]],
    [2**31 - 1] * 3,
]


def saved(pick, path):
    modes = {
        side: pick.choice(["none", "int8", "tq3", "tq4"]) for side in ("key_mode", "value_mode")
    }
    cache = KVCache(2, 8, **modes, page_size=pick.choice([1, 4]))
    cache.append(*torch.randn(2, pick.choice([0, 1, 9]), 2, 8))
    if pick.random() < 0.5:
        cache.append(*torch.randn(2, 3, 2, 8), cache.fork())
    cache.save(path)


def damage_bytes(pick, path):
    data = bytearray(path.read_bytes())
    for _ in range(pick.randint(1, 3)):
        at = pick.randrange(len(data) + 1)
        data[at : at + pick.choice([0, 1, 1, 8, len(data)])] = pick.randbytes(
            pick.choice([0, 1, 1, 8])
        )
    path.write_bytes(data)


def damage_json(pick, node):
    keys = list(node) if isinstance(node, dict) else range(len(node))
    if not keys:
        return
    key, chance = pick.choice(keys), pick.random()
    if isinstance(node[key], dict | list) and chance < 0.8:
        damage_json(pick, node[key])
    elif chance > 0.9:
        del node[key]
    elif chance > 0.8 and isinstance(node, list):
        node.append(node[key])
    else:
        node[key] = json.loads(json.dumps(pick.choice(VALUES)))


def damage_contents(pick, path):
    """The checksum is made right again, so that the later checks are reached."""
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {x: file.get_tensor(x).clone() for x in file.keys()}  # noqa: SIM118
    config = json.loads(metadata["config"])
    for _ in range(pick.randint(1, 2)):
        if not tensors or pick.random() < 0.7:
            damage_json(pick, config)
            continue
        name = pick.choice(sorted(tensors))
        old = tensors.pop(name)
        noise = (
            torch.randint(256, (old.nbytes,), dtype=torch.uint8).view(old.dtype).view(old.shape)
            if old.numel()
            else old
        )
        new = pick.choice(
            [
                noise,
                noise,
                old.flatten()[:0],
                old.flatten(),
                old.float(),
                old.sum(),
                torch.stack([old, old]),
            ]
        )
        tensors[pick.choice([name, name, name, "0.1", "2.0", "0.-1", "0.00", "x"])] = new
    metadata["config"] = pick.choice([json.dumps(config)] * 50 + ["[" * 100_000, "null", "[]"])
    metadata["sha256"] = _checksum(metadata["config"], list(tensors), tensors.__getitem__)
    save_file(tensors, path, metadata)


def use(cache, path):
    pool = getattr(cache, "pool", cache)
    for seq in pool.seqs:
        assert {len(rows) for rows in pool.read(seq).values()} == {pool.length(seq)}
        if isinstance(cache, KVCache) and cache.length(seq):
            cache.attend(cache.read(seq)[0][:1], seq)
        twin = pool.fork(seq)
        pool.append(pool.read(seq), twin)
        pool.rollback(min(1, pool.length(seq)), seq=seq)
    cache.save(path)
    type(cache).load(path)


def run(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        saved(pick, path := Path(folder, "cache"))
        (damage_bytes if pick.random() < 0.3 else damage_contents)(pick, path)
        start = time.process_time()
        try:
            use(pick.choice([KVCache, PagedCache]).load(path, memory_budget=1 << 26), path)
        except (CacheFileError, CacheFull):
            return "refused"
        finally:
            assert time.process_time() - start < 10, "a small file took long"
    return "loaded"
