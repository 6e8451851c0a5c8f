"""The generators behind scripts/generate_docs.py."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMAND = "python scripts/generate_docs.py"
