"""A loopback stand-in for an OpenAI-compatible server, in the manner of vLLM, SGLang or OpenAI."""

import json
import math
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from selfcorrect import ServedModel
from selfcorrect.engine.served.client import Client
from selfcorrect.engine.served.source import Served

OPENAI_NAMES = {"model", "messages", "max_tokens", "max_completion_tokens", "temperature", "top_p", "seed"}
OPENAI_NAMES |= {"presence_penalty", "frequency_penalty", "logprobs", "top_logprobs"}


class Fault(NamedTuple):
    status: int
    body: object = "try again"
    headers: tuple = (("retry-after-ms", "1"),)


def error(status, message, **fields):
    return Fault(status, {"error": {"message": message, **fields}})


def entry(token, share):
    return {"token": token, "bytes": list(token.encode()), "logprob": math.log(share)}


def is_prefilled(body):
    return body["messages"][-1]["role"] == "assistant"


class ChatServer(ThreadingHTTPServer):
    """`fault` may replace the reply to a call's body, and `choice` changes parts of it. This one is vLLM's."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.fault = self.choice = lambda body: None
        self.model, self.build = lambda: "m", lambda: None
        self.top, self.text, self.closes_turn = {"yes": 0.6, "no": 0.2, " yes": 0.06, " no": 0.02}, "Yes.", False
        self.card, self.bodies, self.keys = {"id": "m", "owned_by": "vllm", "root": "org/base"}, [], set()
        self.model_path, self.in_flight, self.most_in_flight = "org/base", [], 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def find(self, *timeouts, **settings):
        return Served.find(ServedModel("m", url=self.url, size=1e9, **settings), *timeouts)

    def client(self, *timeouts, **settings):
        return Client(self.find(*timeouts, **settings))

    def objection(self, body):
        if body.get("top_k", 0) < -1:
            return error(400, "top_k is out of range")
        return None

    def listed(self):
        return [entry(token, share) for token, share in self.top.items()]

    def reply(self, body):
        self.bodies.append(body)
        if fault := self.fault(body) or self.objection(body):
            return fault
        logprobs = (
            {"content": [{"top_logprobs": self.listed()[: body["top_logprobs"]]}]} if body.get("logprobs") else None
        )
        choice = {"message": {"content": self.text}, "logprobs": logprobs, "finish_reason": "stop"}
        reply = {
            "model": self.model(),
            "system_fingerprint": self.build(),
            "choices": [choice | (self.choice(body) or {})],
            "usage": {"prompt_tokens": 9 + is_prefilled(body) * (5 if self.closes_turn else 1)},
        }
        return Fault(200, reply, ())


class Sglang(ChatServer):
    """With a SentencePiece model: each token is decoded alone, and entries are kept by their text."""

    def __init__(self):
        super().__init__()
        self.card = {"id": "m", "owned_by": "sglang", "root": "m"}

    def objection(self, body):
        return error(400, "top_k is out of range") if body.get("top_k") == 0 else super().objection(body)

    def listed(self):
        return [entry(*each) for each in {token.lstrip(): share for token, share in self.top.items()}.items()]


class OpenAi(ChatServer):
    """A reasoning model, which takes few parameters."""

    def __init__(self):
        super().__init__()
        self.card, self.closes_turn, self.model = {"id": "m", "owned_by": "system"}, True, lambda: "m-2025-04-16"

    def objection(self, body):
        for name in body.keys() - (OPENAI_NAMES - {"max_tokens", "top_p", "logprobs"}):
            return error(400, f"Unsupported parameter: '{name}'", param=name, code="unsupported_parameter")
        if body.get("temperature", 1) != 1:
            return error(400, "Unsupported value: 'temperature'", param="temperature", code="unsupported_value")
        return None


class _Handler(BaseHTTPRequestHandler):
    def _send(self, status, body, headers=()):
        self.send_response(status)
        kind = "text/html" if isinstance(body, str) else "application/json"
        for name, value in ("Content-Type", kind), *headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_POST(self):
        server = self.server
        server.keys.add(self.headers["Authorization"])
        server.in_flight.append(self)
        server.most_in_flight = max(server.most_in_flight, len(server.in_flight))
        reply = server.reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.in_flight.remove(self)
        with suppress(ConnectionError):  # The client may have given up.
            self._send(*reply)

    def do_GET(self):
        pages = {
            "/v1/models": {"data": [self.server.card | {"created": time.time()}]},
            "/get_model_info": {"model_path": self.server.model_path},
        }
        self._send(*((200, pages[self.path]) if self.path in pages else (404, "")))

    def log_message(self, *_):
        pass
