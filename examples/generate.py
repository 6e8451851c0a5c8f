"""transformers' generate on a DeepSeek-V3.2 model, before and after `patch`.

The model is a small one with random weights, so nothing is downloaded and the tokens mean nothing.
"""

import argparse
import time
from typing import Any

import torch
import transformers
from torch import Tensor

from npu_ops.integrations.transformers import patch

# The latent and the index keys have their true widths.
SIZES: dict[str, Any] = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 256,
    "index_n_heads": 32,
    "index_topk": 256,
    "eos_token_id": None,
}


class Clock:
    """A streamer that notes when the prompt, and then each new token, arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is left to flush."""


def timed_generate(model: Any, prompt: Tensor, steps: int) -> tuple[Tensor, float, float]:
    """Return the new tokens, the seconds to the first, and the seconds for each later one."""
    clock, mask = Clock(), torch.ones_like(prompt)
    tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=steps, streamer=clock)
    start, first, *_, last = clock.times
    return tokens[0, -steps:], first - start, (last - first) / (steps - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=2048, help="tokens in the prompt")
    parser.add_argument("--steps", type=int, default=16, help="tokens to generate")
    options = parser.parse_args()
    if options.prompt < 1 or options.steps < 2:
        got = f"{options.prompt} and {options.steps}"
        parser.error(f"expected --prompt of 1 or more and --steps of 2 or more, got {got}")

    torch.manual_seed(0)
    model = transformers.DeepseekV32ForCausalLM(transformers.DeepseekV32Config(**SIZES)).eval()
    prompt = torch.randint(SIZES["vocab_size"], (1, options.prompt))
    runs = {"stock": timed_generate(model, prompt, options.steps)}
    runs["patch(model)"] = timed_generate(patch(model), prompt, options.steps)
    patch(model, index_dtype=torch.int8)
    runs["with an int8 index"] = timed_generate(model, prompt, options.steps)

    print(
        f"{options.prompt} tokens in the prompt, of which each query keeps {SIZES['index_topk']}\n"
    )
    print(f"{'':<20}{'prefill':>10}{'a token':>12}   tokens as stock")
    for name, (tokens, prefill, decode) in runs.items():
        same = int((tokens == runs["stock"][0]).sum())
        print(f"{name:<20}{prefill:8.2f} s{decode * 1e3:9.1f} ms   {same} of {options.steps}")


if __name__ == "__main__":
    main()
