"""Refreshes everything in README.md and docs/ that is generated from the code or from results."""

from docgen import ROOT, pages

for path, text in pages.expected().items():
    if not path.exists() or path.read_text("utf-8") != text:
        path.write_text(text, "utf-8")
        print(f"wrote {path.relative_to(ROOT)}")
