"""How long a look-up waits for a hub or a server."""

import sys
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    """How long a hub or a server may stay silent, and the function that tells the user of each wait."""

    seconds: float = 600
    notify: Callable[[str], None] = lambda text: print(text, file=sys.stderr)


DEFAULT_TIMEOUTS = Timeouts()
