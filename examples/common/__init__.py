"""What the examples on a real language model share."""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

FEWEST_TOKENS = 128


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face name or a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: part of Python's manual)"
    )
    return parser


def load(options: argparse.Namespace, most_tokens: int) -> tuple[Any, Tensor]:
    """Return the model in float32, and the start of the text as tokens."""
    text, name = _read_text(options.text, 64 * most_tokens), options.model
    print(f"Loading {name} ...", file=sys.stderr)
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"--model: expected a causal language model's name or folder, got {name}: {error}")
    most = min(most_tokens, getattr(model.config, "max_position_embeddings", most_tokens))
    token_ids = torch.tensor(tokenizer(text, truncation=True, max_length=most).input_ids)
    if len(token_ids) < FEWEST_TOKENS:
        sys.exit(f"--text: expected at least {FEWEST_TOKENS} tokens, got {len(token_ids)}")
    return model, token_ids


def perplexity(model: Any, token_ids: Tensor, **inputs: Any) -> float:
    return float(model(token_ids[None], labels=token_ids[None], **inputs).loss.exp())


def _read_text(path: Path | None, characters: int) -> str:
    if path is None:
        return topics["specialnames"]  # from Python's language reference
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except (OSError, UnicodeError) as error:
        sys.exit(f"--text: expected a readable UTF-8 file, got {path}: {error}")
