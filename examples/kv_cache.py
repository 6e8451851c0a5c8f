"""Measures each cache mode on a language model, then resumes a saved prompt in a new process."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import common
import torch
from torch import Tensor

from npu_ops import ParametersInvalid, PrefixStore
from npu_ops.integrations.transformers import ModelCache

MOST_TOKENS, NEW_TOKENS = 2048, 12
MODES = [
    ("none", "none"),
    ("int8", "int8"),
    ("int8", "tq4"),
    ("int8", "tq3"),
    ("tq4", "int8"),
    ("tq4", "tq4"),
    ("tq3", "tq3"),
]


def print_modes(model: Any, token_ids: Tensor) -> None:
    print(f"{len(token_ids)} tokens. Mode none stores float32 here; bfloat16 would take half.\n")
    print("keys  values  bytes a token  perplexity")
    for key_mode, value_mode in MODES:
        cache = ModelCache(model, key_mode=key_mode, value_mode=value_mode)
        perplexity = common.perplexity(model, token_ids, cache=cache)
        size = cache.pool.bytes_per_token
        print(f"{key_mode:6}{value_mode:8}{size:13}{perplexity:12.3f}", flush=True)


def continue_prompt(model: Any, prompt: Tensor, store: PrefixStore) -> None:
    cache = ModelCache(model, key_mode="int8", value_mode="int8")
    restored = store.restore(prompt[:-1], cache)  # the model needs a token to run on
    tokens = model.generate(
        prompt[None],
        attention_mask=torch.ones_like(prompt[None]),
        cache=cache,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
    )
    stored = store.put(prompt, cache)
    print(f"  restored {restored} of {len(prompt)} tokens; the store has {stored}")
    print(f"  continues with {tokens[0, len(prompt) :].tolist()}", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = common.parser_for(__doc__)
    parser.add_argument(
        "--resume", type=Path, metavar="FOLDER", help="only continue the text, from this store"
    )
    options = parser.parse_args()
    model, token_ids = common.load(options, MOST_TOKENS)
    prompt = token_ids[:-NEW_TOKENS]
    try:
        if options.resume:
            continue_prompt(model, prompt, PrefixStore(options.resume, identity=options.model))
            return
        print_modes(model, token_ids)
    except ParametersInvalid as error:
        sys.exit(str(error))

    with tempfile.TemporaryDirectory() as folder:
        print("\nIn this process:")
        continue_prompt(model, prompt, PrefixStore(folder, identity=options.model))
        command = [sys.executable, __file__, *sys.argv[1:], "--resume", folder]
        resumed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
        print("In a new process:", resumed.stdout, sep="\n", end="")


if __name__ == "__main__":
    main()
