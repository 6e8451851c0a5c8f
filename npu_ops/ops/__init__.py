"""Each op's signature, docstring, checks and fake kernel."""
