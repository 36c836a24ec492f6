import functools
import http.server
import threading
from pathlib import Path

import pytest
import torch

from sennit.data import ImageField, Loader, read, storage
from tests.data.test_sources import pixels, write_tar
from tests.helpers import picture, refused, write_rows


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path.endswith(".jpg") and server.failures:
            server.failures -= 1
            return self.send_error(503)
        path = Path(self.translate_path(self.path))
        if not (server.serves_ranges and "Range" in self.headers and path.is_file()):
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        data = path.read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def files():
    photos = [picture(f"site/img/{n}.jpg", seed=n) for n in range(3)]
    write_rows("site/rows.jsonl", [{"image": f"img/{n}.jpg"} for n in range(3)])
    write_tar("site/shard.tar", [(f"{n}.jpg", Path(path).read_bytes()) for n, path in enumerate(photos)])
    return pixels("site/rows.jsonl")


@pytest.fixture
def server(files, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_WAITS", (0.01,) * 4)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=str(Path("site").absolute()))
    ) as running:
        running.failures, running.serves_ranges, running.url = 0, True, f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_http_gives_what_the_disk_does(server, files, ranges):
    server.serves_ranges, server.failures = ranges, 3
    assert torch.equal(pixels(f"{server.url}/rows.jsonl"), files)
    assert torch.equal(pixels(f"{server.url}/shard.tar"), files)
    refused("source-missing", read, f"{server.url}/none.csv")


def test_a_missing_file_is_a_bad_row_and_an_outage_is_not(server):
    Path("site/img/1.jpg").unlink()
    loader = Loader(f"{server.url}/rows.jsonl", {"image": ImageField(size=8)}, 3)
    assert [batch.ids for batch in loader] == [[0, 2]]
    assert [(each.code, each.line) for each in loader.skipped] == [("media-missing", 2)]
    server.failures = 1000
    refused("read-failed", list, loader)
    assert len(loader.skipped) == 1


def test_s3(files, monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    running = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    running.start()
    settings = {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    for key, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{running.get_host_and_port()[1]}"}).items():
        monkeypatch.setenv(f"AWS_{key}", value)
    try:
        bucket = fsspec.filesystem("s3")
        bucket.mkdir("bucket")
        bucket.put("site/", "bucket/", recursive=True)
        for url in ("s3://bucket/rows.jsonl", "s3://bucket/*.tar", "s3://bucket/img"):
            assert torch.equal(pixels(url), files), url
        assert (
            "none.jpg"
            in refused(
                "media-missing",
                list,
                Loader([{"image": "s3://bucket/none.jpg"}], {"image": ImageField()}, max_bad_rows=0),
            ).message
        )
    finally:
        running.stop()
