"""Real servers on loopback: in a thread of the test, or as the command."""

import base64
import re
import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
import uvicorn

import sennit
from tests.helpers import start, wait_until


def uri(path):
    return f"data:image/jpeg;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


@contextmanager
def served(run, *overrides, **options):
    """Yields a client of `sennit.serve`. The uvicorn server is only watched, so that it can be told to stop."""
    servers, errors = [], []

    class Watched(uvicorn.Server):
        def __init__(self, config):
            super().__init__(config)
            servers.append(self)

    def work():
        try:
            sennit.serve(run, *overrides, port=0, **options)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work, daemon=True)
    with patch("uvicorn.Server", Watched):
        thread.start()
        wait_until(lambda: errors or (servers and servers[0].started))
    if errors:
        raise errors[0]
    host, port = servers[0].servers[0].sockets[0].getsockname()
    try:
        with httpx.Client(base_url=f"http://{host}:{port}", trust_env=False, timeout=60) as client:
            yield client
    finally:
        servers[0].should_exit = True
        thread.join()


@contextmanager
def command(*arguments):
    """Yields the process of `sennit serve`, and its address."""
    with start("serve", *arguments, "--port", 0) as process:
        try:
            said = ""
            while not (found := re.search(r"http://[\d.]+:\d+", said)):
                said += (line := process.stdout.readline())
                assert line, said
            yield process, found[0]
        finally:
            process.kill()


def predicted(client, *rows, **options):
    response = client.post("/predict", json={"rows": rows, **options})
    assert response.status_code == 200, response.text
    return response.json()["results"]


def raw(client, request):
    """Sends bytes as they are, and returns the answer's status without waiting for the request to be whole."""
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        connection.sendall(request)
        return int(connection.recv(100).split()[1])
