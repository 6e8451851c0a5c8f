"""Runs vllm-ascend on the virtual NPU, and compares its log-probabilities with transformers'."""

import argparse
import sys
import tempfile
import textwrap
from pathlib import Path

import checkpoints
import transformers
from oracle import Oracle
from runs import MODES, PROMPTS, STEPS, run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=MODES, default="bfloat16", help="default: %(default)s")
    options = parser.parse_args()
    mode = MODES[options.mode]
    transformers.logging.disable_progress_bar()

    print(f"Generating {STEPS} tokens for each prompt with vllm-ascend ...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        model = checkpoints.save(mode.family, Path(name) / "original")
        try:
            result = run(mode, model, Path(name))
        except RuntimeError as failure:
            sys.exit(str(failure))
        errors = Oracle(model).errors(PROMPTS, result.answers)

    print(f"{options.mode}: {result.seconds:.0f} s, {result.peak_bytes / 2**30:.1f} GiB at most")
    print("prompt   error   tokens")
    for prompt, error, (tokens, _) in zip(PROMPTS, errors, result.answers, strict=True):
        print(f"{len(prompt):6}  {error:6.3f}   {textwrap.shorten(str(tokens), 70)}")
    agrees = max(errors) < mode.tolerance
    print(f"It {'agrees' if agrees else 'does not agree'} with transformers to {mode.tolerance}.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
