"""A model behind an OpenAI-compatible server."""

from selfcorrect.models.served.client import Client
from selfcorrect.models.served.source import Served

__all__ = ["Client", "Served"]
