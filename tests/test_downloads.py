"""Downloading and unpacking benchmarks, against a loopback server."""

import hashlib
import http.server
import io
import tarfile
import threading
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tasclib import InputError
from tasclib.data import download
from tasclib.data.benchmarks import BENCHMARKS

DRIVE_PREFIX = download._DRIVE
RESOURCE_KEY = "0-a_Key"
COUNTS = {"train": 12, "validation": 12}


def make_archive(extra_names=()):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name in [*(f"{domain}/class{number}/a.jpg" for domain in COUNTS for number in range(12)), *extra_names]:
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    return content.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `/a.tar` directly. Its Drive paths need the resource key, and a confirmation unless the id is `small`."""

    def do_GET(self):
        url = urlsplit(self.path)
        query, content_type, body = parse_qs(url.query), "application/octet-stream", self.server.archive
        if url.path not in ("/a.tar", "/uc", "/download"):
            return self.send_error(404)
        if url.path != "/a.tar" and query.get("resourcekey") != [self.server.resource_key]:
            content_type, body = "text/html", b'<p class="uc-error-subcaption">You need access</p>'
        elif url.path != "/a.tar" and query["id"] != ["small"] and query.get("uuid") != ["once"]:
            fields = '<input type="hidden" name="id" value="large"><input type="hidden" name="uuid" value="once">'
            form = f'<form id="download-form" action="{self.server.url}/download">{fields}</form>'
            content_type, body = "text/html", form.encode()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """Shrink VisDA to 12 images a domain, and use empty home and data directories."""
    monkeypatch.setitem(BENCHMARKS, "visda", replace(BENCHMARKS["visda"], domains=COUNTS))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TASC_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.archive, server.resource_key = make_archive(), RESOURCE_KEY
        monkeypatch.setattr(download, "_DRIVE", f"{server.url}/uc?id=")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def make_download(server, path="/a.tar"):
    return download.Download("a.tar", server.url + path, hashlib.sha256(server.archive).hexdigest())


def test_download_is_verified_and_unpacked(server, data_directory):
    item = make_download(server)
    for broken in (replace(item, checksum="0" * 64), replace(item, url=item.url + ".gone")):
        with pytest.raises(InputError, match=r"(?s)a\.tar.*put it in .*downloads"):
            download.install_dataset("visda", downloads=[broken])
        assert not (data_directory / "visda").exists()
    assert download.install_dataset("visda", downloads=[item]) == download.install_dataset("visda") == COUNTS


def test_download_is_announced_with_its_size(server, capsys):
    download.install_dataset("visda", downloads=[make_download(server)])
    assert f"Downloading a.tar ({len(server.archive) / 1000:.1f}kB) from 127.0.0.1" in capsys.readouterr().err


def test_archive_cannot_write_outside_its_directory(server, data_directory):
    server.archive = make_archive(["../../escaped.jpg"])
    with pytest.raises(InputError, match="unpack"):
        download.install_dataset("visda", downloads=[make_download(server)])
    assert [path.name for path in data_directory.iterdir()] == ["downloads"]


@pytest.mark.parametrize("file_id", ["small", "large"])
def test_resource_key_is_sent_to_drive(server, file_id):
    item = make_download(server, f"/uc?id={file_id}&resourcekey={RESOURCE_KEY}")
    assert download.install_dataset("visda", downloads=[item]) == COUNTS


def test_drive_refusal_gives_reason_and_remedy(server):
    with pytest.raises(InputError, match=r"(?s)You need access.*put it in .*downloads"):
        download.install_dataset("visda", downloads=[make_download(server, "/uc?id=large")])


@pytest.mark.parametrize(
    ("dataset", "resource_key"), [("office31", "0-gNMHVtZfRAyO_t2_WrOunA"), ("officehome", "0-2SNWq0CDAuWOBRRBL7ZZsw")]
)
def test_office_links_send_their_resource_keys(server, dataset, resource_key):
    server.resource_key = resource_key
    (published,) = download.DOWNLOADS[dataset]
    item = make_download(server, "/uc?id=" + published.url.removeprefix(DRIVE_PREFIX))
    assert download.install_dataset("visda", downloads=[item]) == COUNTS


def test_archive_path_expands_home(tmp_path):
    (tmp_path / "visda.tar").write_bytes(make_archive())
    assert download.install_dataset("visda", Path("~/visda.tar")) == COUNTS
