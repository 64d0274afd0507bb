import sys

import psutil
import pytest
from rich.console import Console

from bench.process import running
from bench.servers import Launch, Server
from bench.table import Entry, comparison_table
from server.bench.client import BenchError, Reply, Usage
from server.bench.results import summarize
from server.bench.workloads import Name

SERVER_WITH_A_WORKER = """
import http.server, subprocess, sys
subprocess.Popen(["sleep", "60"])
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def script(source):
    return Launch([sys.executable, "-c", source], {}, {})


def test_a_server_is_stopped_with_its_workers(tmp_path):
    with running(script(SERVER_WITH_A_WORKER), tmp_path / "log") as server:
        assert server.resident_bytes() > 0
        tree = [server.process, *server.process.children()]
    assert len(tree) == 2
    _, alive = psutil.wait_procs(tree, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_server_that_dies_is_an_error_that_names_its_log(tmp_path):
    with (
        pytest.raises(BenchError, match=r"status 3 \(see .*log\)"),
        running(script("raise SystemExit(3)"), tmp_path / "log"),
    ):
        pass


def test_the_table_compares_best_repeats():
    def entry(server, *rates):
        results = [summarize("solo", 0, [Reply(Usage(1, rate), [1])], 1) for rate in rates]
        return Entry(server, script(""), 1, 1, 1, 0, results)

    entries = [entry(Server.WRENSERVE, 90, 100), entry(Server.VLLM, 40, 30)]
    console = Console(record=True, width=80)
    console.print(comparison_table(entries, [Name.SOLO]))
    assert "solo, tokens/s 100.0 40.0 2.50x" in " ".join(console.export_text().split())
