"""Failures that reach the user as one message, without a traceback."""


class SelfcorrectError(Exception):
    """The base of the errors that `Sweep.run` raises."""


class InputError(SelfcorrectError):
    """Something the user gave is wrong. The message names it and the fix. Exit status 2."""


class ModelError(Exception):
    """One model cannot be measured, and trying again would not help. Only its own cells fail."""


class ExchangeError(Exception):
    """The shards of a model could not reach one another. The fault is in the devices or the network, not a request."""


class StorageError(SelfcorrectError):
    """Results cannot be written, so going on would waste compute. Exit status 1."""


class ClusterError(SelfcorrectError):
    """The Ray that a run started for itself has died. Exit status 1."""


def describe(error: BaseException, longest: int = 400) -> str:
    """Return one line about an exception from a library, whose own text can run to pages."""
    text = " ".join(str(error).split())
    text = text if len(text) <= longest else f"{text[:longest]}…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
