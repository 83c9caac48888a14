"""The error that every layer raises for something its caller can put right."""


class RingmillError(ValueError):
    """A one-line message that names the thing, the value and the way out. Commands print it without a traceback."""
