"""The real command on a real socket."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMAND = str(Path(sys.executable).with_name("wrenserve"))


def wait_for(condition, seconds=60):
    """Polls for a true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str

    def chat(self, content="Hello!", **fields):
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8} | fields
        return httpx.post(f"{self.url}/v1/chat/completions", json=body, timeout=120)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        [value] = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return value


@contextmanager
def running_server(*arguments, cwd=None, env=None):
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen(
            [COMMAND, "serve", *map(str, arguments), "--port", "0"],
            cwd=cwd,
            env=os.environ | (env or {}),
            stdout=output,
            stderr=output,
        )

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready at (\S+)\n", log.read_text())

        try:
            server = Server(process, log, wait_for(address, 600)[1])
            httpx.get(f"{server.url}/health", timeout=60).raise_for_status()
            yield server
        finally:
            process.terminate()
            process.wait()
