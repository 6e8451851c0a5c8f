"""What transformers computes in float32, and how far vLLM's answers are from it."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

Answer = tuple[list[int], Tensor]  # the new tokens, and log-probabilities [steps, vocabulary]
TOLERANCE = 0.04
_CHUNK = 128  # the stock indexer holds a score for every query, head and key


class Oracle:
    def __init__(self, folder: Path) -> None:
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._caches: dict[tuple[int, ...], DynamicCache] = {}

    def errors(self, prompts: list[list[int]], answers: list[Answer]) -> list[float]:
        """For each prompt, the mean difference over the vocabulary at the median step.

        A near tie between two experts can spoil a single step.
        """
        return [
            float((self.log_probabilities(prompt, tokens) - got).abs().mean(1).quantile(0.5))
            for prompt, (tokens, got) in zip(prompts, answers, strict=True)
        ]

    @torch.no_grad()
    def log_probabilities(self, prompt: list[int], tokens: list[int]) -> Tensor:
        """At each step, given the tokens that vLLM chose before it."""
        if (start := tuple(prompt[:-1])) not in self._caches:
            self._caches[start] = DynamicCache(config=self._model.config)
            for chunk in torch.tensor([start]).split(_CHUNK, 1):
                self._model(chunk, cache=self._caches[start])
        rest = torch.tensor([prompt[-1:] + tokens[:-1]])
        logits: Tensor = self._model(rest, cache=copy.deepcopy(self._caches[start])).logits
        return logits[0].log_softmax(1)
