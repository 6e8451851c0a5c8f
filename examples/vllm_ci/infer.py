"""Generates with vLLM, and saves each step's log-probabilities. It knows nothing of npu_ops.

python -m npu_ops run infer.py REQUEST.json ANSWERS.pt
"""

import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams


def main(request_path: str, answers_path: str) -> None:
    request = json.loads(Path(request_path).read_text())
    llm = LLM(**request["options"], skip_tokenizer_init=True, max_logprobs=-1)
    vocabulary = range(llm.model_config.get_vocab_size())
    greedy = SamplingParams(
        temperature=0, max_tokens=request["steps"], logprobs=len(vocabulary), detokenize=False
    )
    answers = []
    for result in llm.generate([{"prompt_token_ids": x} for x in request["prompts"]], greedy):
        output = result.outputs[0]
        steps = [[step[token].logprob for token in vocabulary] for step in output.logprobs]
        answers.append((list(output.token_ids), torch.tensor(steps)))
    torch.save(answers, answers_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
