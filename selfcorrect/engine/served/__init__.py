"""A model behind an OpenAI-compatible server."""

from selfcorrect.engine.served.client import Client
from selfcorrect.engine.served.source import Served

__all__ = ["Client", "Served"]
