"""Our kernels in PyPTO's language. Importing this package imports pypto."""

import logging

# pypto's import turns on debug logging for the whole program, unless the root has a handler.
_placeholder = logging.NullHandler()
logging.root.addHandler(_placeholder)
try:
    import pypto as pypto
finally:
    logging.root.removeHandler(_placeholder)
