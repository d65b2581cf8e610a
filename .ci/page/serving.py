"""The real server, as a process."""

import json
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any

# Generous, since CI has a debug build and may have to download the model.
PATIENCE_SECONDS = 300


def eventually(holds: Callable[[], Any]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


class Server:
    def __init__(self, program: str, options: str, port: int = 0, key: str = "", prefix: str = "") -> None:
        command = [program, "serve", "--port", str(port), "-dev", "cpu", "--temp", "0", *options.split()]
        if key:
            command += ["--api-key", key]
        if prefix:
            command += ["--api-prefix", prefix]
        self.key = key
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert self.process.stderr is not None
        listening = next(line.split()[-1] for line in self.process.stderr if "http://" in line)
        self.port = urllib.parse.urlsplit(listening).port or port
        self.address = f"http://127.0.0.1:{self.port}{prefix}"

    def call(self, path: str, body: Any = None) -> Any:
        """Asks as another client would: a POST if there is a body, and otherwise a GET."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, {"Authorization": f"Bearer {self.key}"})
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as response:
            return json.load(response)

    def is_healthy(self) -> bool:
        assert self.process.poll() is None, "the server has ended"
        try:
            return bool(self.call("/health"))
        except urllib.error.HTTPError as error:
            assert error.code == 503, error
            return False

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        assert self.process.stderr is not None
        self.process.stderr.close()
