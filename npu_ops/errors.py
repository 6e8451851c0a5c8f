"""The exceptions that the ops raise."""


class ParametersInvalid(ValueError):
    """An argument has the wrong type, shape, dtype, device or value. Nothing was written."""


class BackendUnavailable(RuntimeError):
    """A forced back end or instruction set cannot serve the call."""


class CacheFull(MemoryError):
    """A cache needs more memory than its budget or the machine gives. Nothing was changed."""


class CacheFileError(OSError):
    """A cache's file cannot be written, or cannot be read whole. Nothing was changed."""
