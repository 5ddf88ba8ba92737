"""E2B's routes on loopback, for the real SDK. A sandbox is a Python process that the tests feed."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import TemporaryDirectory, mkdtemp

_KERNEL = """
import json, sys
names = {}
for line in sys.stdin:
    exec(json.loads(line), names)
    print("<done>", flush=True)
"""


class Cloud:
    def __init__(self, disk):
        self.disk = disk
        self.kernels, self.created, self.renewals = {}, [], []
        self.refusals, self.times = 0, []
        self.fault = None
        """For /execute: an HTTP status, or "cut" to end the stream early."""

    def is_busy(self):
        self.refusals -= 1
        return self.refusals >= 0

    def create(self, body):
        self.times.append(time.monotonic())
        name = f"box{len(self.created)}"
        self.created.append(body)
        command = [sys.executable, "-I", "-S", "-u", "-c", _KERNEL]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.kernels[name] = subprocess.Popen(command, cwd=mkdtemp(dir=self.disk), **pipes)
        return {"templateID": "t", "sandboxID": name, "clientID": "c", "envdVersion": "0.4.0"}

    def kill(self, name):
        if kernel := self.kernels.pop(name, None):
            kernel.kill()
            kernel.wait()

    def execute(self, name, code):
        kernel = self.kernels[name]
        print(json.dumps(code), file=kernel.stdin, flush=True)
        for line in kernel.stdout:
            if line == "<done>\n":
                return
            yield {"type": "stdout", "text": line, "timestamp": 0}
        yield {"type": "error", "name": "UnexpectedEndOfExecution", "value": "", "traceback": ""}


@contextmanager
def e2b_cloud(monkeypatch):
    disk = TemporaryDirectory()
    cloud, one_at_a_time = Cloud(disk.name), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            if self.path.endswith(("/execute", "/sandboxes")) and cloud.is_busy():
                status = (429, 503)[cloud.refusals % 2]
                self.answer(status, [{"code": status, "message": "slow down"}])
            elif self.path == "/execute":
                with suppress(ConnectionError):
                    self.execute(body["code"])
            elif self.headers["X-API-KEY"] != "e2b_" + "0" * 40:
                self.answer(401, [{"code": 401, "message": "bad key"}])
            elif self.path.endswith("/sandboxes"):
                with one_at_a_time:
                    self.answer(201, [cloud.create(body)])
            else:
                cloud.renewals.append(self.path)
                self.answer(204)

        def do_DELETE(self):
            cloud.kill(self.path.rpartition("/")[2])
            self.answer(204)

        def execute(self, code):
            if cloud.fault:
                self.answer(200 if cloud.fault == "cut" else cloud.fault)
            else:
                self.answer(200, cloud.execute(self.headers["E2b-Sandbox-Id"], code))

        def answer(self, status, lines=()):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            for line in lines:
                self.wfile.write(json.dumps(line).encode() + b"\n")

        def log_message(self, *_):
            pass

    with disk, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("E2B_API_KEY", "e2b_" + "0" * 40)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("E2B_DEBUG", raising=False)
        monkeypatch.setattr("mtrl.envs.sandbox.e2b.RETRY_SECONDS", [0.01] * 3)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield cloud
        finally:
            server.shutdown()
            for name in list(cloud.kernels):
                cloud.kill(name)
