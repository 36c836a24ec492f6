import base64
import functools
import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

import sennit
from sennit.data import ImageField, Loader, Media, read
from sennit.data.io import expanding, storage
from tests.data.sources.test_sources import pixels, write_tar
from tests.helpers import as_file, classify_config, picture, read_rows, refused, write_rows


class Handler(http.server.SimpleHTTPRequestHandler):
    """Also a proxy for its own files: it ignores the host in a request, and refuses to open a tunnel."""

    def is_answered(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        self.path = urlsplit(self.path).path
        if self.path in server.redirects:
            self.send_response(302)
            self.send_header("Location", server.redirects[self.path])
            self.end_headers()
        elif self.path in server.statuses:
            self.send_error(server.statuses[self.path])
        return self.path in server.redirects or self.path in server.statuses

    def do_CONNECT(self):
        self.server.requests.append((self.command, self.path, self.headers))
        self.send_error(403)

    def do_HEAD(self):
        if not self.is_answered():
            super().do_HEAD()

    def do_GET(self):
        server = self.server
        if self.is_answered():
            return None
        is_failing_block = self.headers["Range"] and server.fails_every_other and len(server.requests) % 2 == 0
        if is_failing_block and self.headers["Range"] != "bytes=1-1":
            return self.send_error(503)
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
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=str(Path("site").absolute()))
    ) as running:
        running.failures, running.serves_ranges, running.url = 0, True, f"http://127.0.0.1:{running.server_port}"
        running.requests, running.statuses, running.redirects, running.fails_every_other = [], {}, {}, False
        running.handle_error = lambda *_: None  # A client hangs up when it is sent more than the range it asked for.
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


@pytest.mark.parametrize("ranges", [True, False])
def test_a_large_file_is_read_in_blocks_that_are_each_retried(server, files, ranges, monkeypatch):
    monkeypatch.setattr(storage, "_REMOTE_BLOCK", 1000)
    data = Path("site/large.bin")
    data.write_bytes(bytes(range(251)) * 600)
    server.serves_ranges, server.fails_every_other = ranges, True
    with storage.opened(f"{server.url}/large.bin") as file:
        assert b"".join(file) == data.read_bytes()
        assert (file.seek(-5, 2), file.read()) == (251 * 600 - 5, data.read_bytes()[-5:])
    starts = [headers["Range"].split("-")[0] for _, _, headers in server.requests if headers["Range"]]
    assert starts.count("bytes=0") <= 2
    assert len(starts) > 10 if ranges else len(starts) == 1
    assert torch.equal(pixels(f"{server.url}/shard.tar"), files)


@pytest.mark.parametrize("status", [401, 403, 404, 410])
@pytest.mark.parametrize("cache", [True, False])
def test_a_refused_picture_is_a_bad_row_and_a_refused_table_an_error(server, status, cache):
    server.statuses["/img/1.jpg"] = status
    loader = Loader(f"{server.url}/rows.jsonl", {"image": ImageField(size=8, cache=cache)}, 3)
    assert [batch.ids for batch in loader] == [[0, 2]]
    assert [(finding.line, f"answered {status}" in finding.message) for finding in loader.skipped] == [(2, True)]
    clip = Media.of("img/1.jpg", server.url)
    assert f"answered {status}" in refused("media-missing", lambda: clip.open().__enter__()).message
    server.statuses["/rows.jsonl"] = status
    refused("read-failed" if status < 404 else "source-missing", read, f"{server.url}/rows.jsonl")


def test_a_shard_that_is_denied_costs_no_rows(server):
    loader = Loader(f"{server.url}/shard.tar", {"image": ImageField(size=8)}, 3)
    server.statuses["/shard.tar"] = 403
    assert "403" in refused("read-failed", list, loader).message
    assert not loader.skipped


def test_urls_reach_the_server_as_they_are_written(server, files):
    signed = "/%72ows.jsonl?sig=a%2Fb%3D%2b%7E+c&name*=UTF-8''x&arn=aws::1&list=[0]&q=?"
    server.redirects["/moved"] = signed
    for url in (signed, "/moved"):
        assert torch.equal(pixels(server.url + url), files)
    assert {path for _, path, _ in server.requests if "jsonl" in path} == {signed}
    picture("site/é 100% [1].jpg")
    assert Media.of("../é 100% [1].jpg", f"{server.url}/img").read() == Path("site/é 100% [1].jpg").read_bytes()
    for url in ("http://", "http://ann:se/cret@127.0.0.1/a.jpg"):
        assert "cret" not in refused("media-missing", Media.of(url, "").read).message


def test_a_missing_first_shard_ends_a_long_range(server):
    assert refused("source-missing", read, server.url + "/{000..999}{000..999}.tar").file.endswith("/000000.tar")


def test_proxies_are_taken_from_the_environment(server, files, monkeypatch):
    url = f"{server.url}/rows.jsonl"
    monkeypatch.setenv("HTTP_PROXY", server.url)
    monkeypatch.setenv("HTTPS_PROXY", server.url)
    assert torch.equal(pixels(url), files)
    assert all(path.startswith(server.url) for _, path, _ in server.requests)
    # A proxy that refuses is no fault of the row.
    refused("read-failed", Media.of("img/0.jpg", server.url.replace("http", "https")).read)
    assert server.requests[-1][0] == "CONNECT"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    storage.read_bytes(url)
    assert server.requests[-1][1] == "/rows.jsonl"


def test_no_secret_of_a_url_is_shown_or_stored(server, memes, cli, monkeypatch):
    private = server.url.replace("//", "//ann:hunter2@")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path("wandb-home").absolute()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    Path("site/memes").symlink_to(memes)
    rows = [row | {"img": f"memes/{row['img']}?sig=s3cr3t"} for row in read_rows(memes / "val.jsonl")]
    rows[0]["img"], rows[1]["img"], rows[2]["img"] = "gone.jpg?sig=s3cr3t", "denied.jpg?s3cr3t", "rows.jsonl?t=s3cr3t"
    Path(write_rows("site/train.jsonl", rows)).write_text(Path("site/train.jsonl").read_text() + "{broken\n")
    server.statuses["/denied.jpg"] = 403
    table = f"{private}/train.jsonl?X-Amz-Signature=s3cr3t&expires=1"
    settings = {"data__train": table, "data__max_bad_rows": 4, "trainer__steps": 3, "trainer__check": True}
    config = as_file(classify_config(memes, data__val=table, **settings))
    monkeypatch.setattr(sys, "argv", ["sennit", "train", config, f"data.train={table}"])
    commands = [
        (0, *sys.argv[1:], "trainer.trackers=[{type: wandb, mode: offline}]"),
        (0, "train", config, "output=other", f"data.val={table}2", "trainer.check=false"),
        (1, "check", config, "--json", "data.max_bad_rows=0"),
        (0, "show", config),
        (0, "show", config, "--json"),
        (0, "config", config),
        (0, "config", config, "--json"),
        (0, "compare", "run", "other"),
        (0, "compare", "run", "other", "--json"),
        (0, "eval", "run", "--json"),
        (1, "init", f"{private}/none.csv?sig=s3cr3t"),
        (2, "init", "a.csv", table),
    ]
    shown = {}
    for expected, *arguments in commands:
        status, out, err = cli(*arguments)
        assert status == expected, err
        shown[" ".join(arguments)] = (out + err).encode()
    Path("fails.py").write_text(f"raise ValueError({json.dumps(table)})")
    command = [sys.executable, "-m", "sennit", "config", config, "plugins=[fails.py]", "--debug"]
    shown["--debug"] = subprocess.run(command, capture_output=True).stderr
    assert b"Traceback" in shown["--debug"]

    credentials = base64.b64encode(b"ann:hunter2").decode()
    assert all(headers["Authorization"] == f"Basic {credentials}" for _, _, headers in server.requests)
    assert len(read_rows("run/skipped.jsonl")) == 8
    for file in Path("run").rglob("*"):
        if file.is_file() and file != Path("run/config.yaml"):
            shown[str(file)] = file.read_bytes()
    assert b"***@127.0.0.1" in shown["run/report.html"]
    assert [name for name, text in shown.items() if b"hunter2" in text or b"s3cr3t" in text] == []


def test_a_saved_model_holds_no_secret_of_a_path(server, memes, caplog):
    Path("site/memes").symlink_to(memes)
    path = server.url.replace("//", "//ann:hunter2@") + "/memes/img/{id}.jpg?sig=s3cr3t"
    run = sennit.train(classify_config(memes, data__fields__image={"path": path, "size": 32}, trainer__steps=1))
    assert not re.search("hunter2|s3cr3t", Path("run/model/model.json").read_text())
    assert "label" in sennit.load(run).predict([{"id": 1, "text": "a cat"}])[0]
    sennit.load(Path("run/model").rename("alone"))
    assert "secret-missing" in caplog.text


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
        for path in ("rows.jsonl", "*.tar", "img", "img/?.jpg", "img/[012].jpg", "img/{0..2}.jpg"):
            assert torch.equal(pixels(f"s3://bucket/{path}"), files), path
        bucket.pipe({f"bucket/set [1]/{name}": b"" for name in ("a0", "a1", "a2", "b[0]")})
        assert expanding.expand("s3://bucket/set [1]/a[01]") == [f"s3://bucket/set [1]/a{n}" for n in (0, 1)]
        assert expanding.expand("s3://bucket/set [1]/b[0]") == ["s3://bucket/set [1]/b[0]"]
        refused("source-missing", expanding.expand, "s3://bucket/img/[89].jpg")
        denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:*", "Resource": "arn:aws:s3:::bucket/img/1.jpg"}
        bucket.call_s3("put_bucket_policy", Bucket="bucket", Policy=json.dumps({"Statement": [denial]}))
        assert "403" in refused("media-missing", Media.of("s3://bucket/img/1.jpg", "").read).message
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
