"""A small OpenAI-compatible server on loopback, whose replies a test can spoil."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64
    api_key = None
    models = ("first", "second")
    longest_token = 12  # in characters
    template_tokens = 13
    output_tokens = 3

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []

    def count(self, *messages):
        pattern = rf"[A-Za-z]{{1,{self.longest_token}}}|\S"
        return self.template_tokens + len(re.findall(pattern, " ".join(messages)))

    def events(self, body):
        usage = {
            "prompt_tokens": self.count(*(message["content"] for message in body["messages"])),
            "completion_tokens": self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": 2},
        }
        return [
            {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
            *[{"choices": [{"delta": {"content": "word "}}], "usage": None}] * self.output_tokens,
            {"choices": [{"delta": {}, "finish_reason": "stop"}]},
            {"choices": [], "usage": usage},
            "[DONE]",
        ]

    def spoil(self, change):
        """Pass every stream's list of events through `change`."""
        events = self.events
        self.events = lambda body: change(events(body))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer("/v1/models", json.dumps({"data": [{"id": i} for i in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        data = (e if isinstance(e, str) else json.dumps(e) for e in self.server.events(body))
        events = "".join(f"data: {each}\r\n\r\n" for each in data)
        self.answer("/v1/chat/completions", f": ping\r\n\r\n{events}")

    def answer(self, path, text):
        status = 200
        if self.path != path:
            status, text = 404, "no such path"
        elif (
            self.server.api_key and self.headers["Authorization"] != f"Bearer {self.server.api_key}"
        ):
            status, text = 401, "wrong key"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def mock():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
