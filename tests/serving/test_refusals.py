"""What the server turns away, and how it stops."""

import io
import json
import shutil
import signal
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
from PIL import Image

import sennit
from tests.helpers import refused, wait_until
from tests.serving.servers import command, predicted, raw, served, uri


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_row_names_no_file_and_no_url_unless_a_folder_is_allowed(classifier, memes):
    Path("open").mkdir()
    for name in ("open/a.jpg", "secret.jpg", "open-too.jpg"):
        shutil.copy(memes / "img/1.jpg", name)
    outside = [
        str(Path("secret.jpg").absolute()),
        "../secret.jpg",
        "..\\secret.jpg",
        "../absent.jpg",
        "../open-too.jpg",
    ]
    outside += [{"path": outside[0]}, [outside[0]], f"['{outside[0]}']", Path(outside[0]).as_uri()]
    if sys.platform != "win32":
        Path("open/link.jpg").symlink_to(outside[0])
        outside.append("link.jpg")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as other:
        outside.append(f"http://127.0.0.1:{other.server_port}/a.jpg")
        for folder, names in ((None, [*outside, "open/a.jpg"]), ("open", outside)):
            with served(classifier, allow_folder=folder) as client:
                results = predicted(client, *({"img": name, "text": "a"} for name in names))
                assert [result["error"].rpartition("[")[2] for result in results] == ["file-refused]"] * len(names)
                assert ("label" in predicted(client, {"img": "a.jpg", "text": "a"})[0]) == bool(folder)
        other.socket.setblocking(False)
        with pytest.raises(BlockingIOError):  # Nobody has connected.
            other.socket.accept()


def test_bodies_rows_and_pixels_have_limits(classifier, memes):
    row, large = {"img": uri(memes / "img/1.jpg"), "text": "a"}, io.BytesIO()
    Image.new("1", (2000, 2000)).save(large, "PNG")
    Path("large.png").write_bytes(large.getvalue())
    with served(classifier, max_body_mb=0.05, max_rows=2, max_pixels=1_000_000, allow_folder=".") as client:
        head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"
        assert raw(client, head + b"Content-Length: 50001\r\n\r\n") == 413
        assert raw(client, head + b"Transfer-Encoding: chunked\r\n\r\nffff\r\n" + b" " * 0xFFFF + b"\r\n") == 413
        assert code_of(client.post("/predict", files={"img": b" " * 60_000})) == (413, "limit-body")
        assert code_of(client.post("/predict", json={"rows": [row] * 3})) == (413, "limit-rows")
        assert code_of(client.post("/predict", json={"rows": [{"img": uri("large.png")}]})) == (413, "limit-pixels")
        assert code_of(client.post("/predict", files={"img": large.getvalue()})) == (413, "limit-pixels")
        assert "limit-pixels" in predicted(client, row | {"img": "large.png"})[0]["error"]
        for body in (b"", b"\xff", b"[]", b"[" * 40_000, b'{"rows": 1}', b'{"rows": [], "row": 1}'):
            assert code_of(client.post("/predict", content=body)) == (400, "request-invalid")
        broken = client.post("/predict", content=b"x", headers={"Content-Type": "multipart/form-data; boundary=b"})
        assert code_of(broken) == (400, "request-invalid")
        assert "--catalogue" in client.post("/search", json={}).json()["error"]["message"]
        assert client.post("/v1/embeddings", json={"input": "a"}).status_code == 400
        assert "label" in predicted(client, row, row)[1]


def test_a_key_can_be_required_and_without_one_only_local_names_are_served(classifier, monkeypatch):
    with served(classifier) as client:
        assert code_of(client.get("/model", headers={"Host": "shop.example:80"})) == (403, "host-refused")
        assert all(client.get("/model", headers={"Host": host}).is_success for host in ("localhost:1", "[::1]:1"))
    monkeypatch.setenv("SENNIT_API_KEY", "sesame")
    with served(classifier) as client:
        for header in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer ü".encode()}):
            assert code_of(client.post("/predict", json={"rows": []}, headers=header)) == (401, "key-wrong")
        assert client.get("/model", headers={"Authorization": "Bearer sesame", "Host": "shop.example"}).is_success
        assert client.get("/health").is_success


def test_what_cannot_be_served_is_named_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refused("port-unavailable", sennit.serve, "run", port=taken.getsockname()[1]).fix
    refused("config-value", sennit.serve, "run", allow_folder="absent")
    refused("config-value", sennit.serve, "run", api_key="")
    refused("config-value", sennit.serve, "run", max_rows=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_sigterm_finishes_the_requests_under_way(classifier, memes):
    body = json.dumps({"rows": [{"img": uri(memes / "img/1.jpg"), "text": "a"}] * 200}).encode()
    with command(classifier, "--batch-size", 1, "--max-queue", 1) as (process, address):

        def is_refused():
            try:
                return not httpx.get(f"{address}/health", trust_env=False)
            except httpx.TransportError:
                return True

        def parts():
            yield body[:10]
            wait_until(lambda: httpx.get(f"{address}/model", trust_env=False).status_code == 503)
            process.send_signal(signal.SIGTERM)
            wait_until(is_refused)
            yield body[10:]

        response = httpx.post(f"{address}/predict", content=parts(), timeout=60, trust_env=False)
        assert sum("label" in result for result in response.json()["results"]) == 200
        assert process.wait(60) == 0
