"""The exceptions that the ops raise."""


class ParametersInvalid(ValueError):
    """An argument has the wrong type, shape, dtype, device or value. Nothing was written."""


class BackendUnavailable(RuntimeError):
    """A forced back end or instruction set cannot serve the call."""
