"""The modules that Ascend code imports, under their own names. `imports.py` puts them in place."""
