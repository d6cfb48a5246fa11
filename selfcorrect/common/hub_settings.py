"""Turns off the Hugging Face client's telemetry and progress bars."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SETTINGS = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS")


@contextmanager
def quiet_hub() -> Iterator[None]:
    """Turn both off within this block, here and in the processes that it starts.

    Setting the variables is not enough, since the client reads them once, on import, and Ray may already have imported
    it while unpickling a task's arguments.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as undo:
        # The processes that this one starts read the settings from the environment.
        for name in (each for each in _SETTINGS if each not in os.environ):
            os.environ[name] = "1"
            undo.callback(os.environ.pop, name, None)
        undo.callback(setattr, constants, "HF_HUB_DISABLE_TELEMETRY", constants.HF_HUB_DISABLE_TELEMETRY)
        constants.HF_HUB_DISABLE_TELEMETRY = True
        if constants.HF_HUB_DISABLE_PROGRESS_BARS is None and not are_progress_bars_disabled():
            disable_progress_bars()
            undo.callback(enable_progress_bars)
        yield
