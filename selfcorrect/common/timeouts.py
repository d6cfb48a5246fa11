"""How long a look-up waits for a hub or a server."""

import sys
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Patience:
    """For how long a hub or a server may stay silent while models are looked up, and who is told of a wait."""

    seconds: float = 600
    notify: Callable[[str], None] = lambda text: print(text, file=sys.stderr)


PATIENT = Patience()
