"""The program that tests install as `vllm` or `sglang`: `server_front.py URL KIND ARGUMENTS...`.

Like the real ones, it listens where it is told to and has a worker process. To start quickly, it
leaves the arguments and every request to a stand-in within the test's own process, at `URL`.
"""

import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", plan["engine"])) as engine:
            other = {self.request: engine, engine: self.request}
            while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[end].sendall(data)


class Front(socketserver.ThreadingTCPServer):
    allow_reuse_address, daemon_threads, request_queue_size = True, True, 128


url, kind, *arguments = sys.argv[1:]
worker = subprocess.Popen(["sleep", "600"])
started = {
    "kind": kind,
    "arguments": arguments,
    "environment": dict(os.environ),
    "pids": [os.getpid(), worker.pid],
}
plan = json.load(build_opener(ProxyHandler({})).open(url, json.dumps(started).encode()))
print(plan["log"])
if plan["fate"] == "exit":
    sys.exit(3)
if plan["fate"] == "hang":
    time.sleep(600)
Front((plan["host"], plan["port"]), Relay).serve_forever()
