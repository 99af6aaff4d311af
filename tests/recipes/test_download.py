import gc
import hashlib
import http.server
import sys
import threading

import pytest

from mps_recipes._shared.download import download

DATA = b"counts" * 100


class Handler(http.server.BaseHTTPRequestHandler):
    """It refuses Python's own user agents. The first part of a path says what else goes wrong."""

    def do_GET(self):
        kind = self.path.split("/")[1]
        if kind == "refusing" or "python" in self.headers["User-Agent"].lower():
            return self.send_error(403)
        body = b"\n<!DOCTYPE html><p>Log in</p>" if kind == "page" else DATA
        self.send_response(200)
        self.send_header("Content-Length", str(len(body) + (kind == "cut")))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("MPS_PORTS_CACHE", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    gc.collect()  # A failed download's socket would otherwise warn in a later test.


@pytest.mark.parametrize(("kind", "cause"), [("refusing", "HTTP 403"), ("page", "web page"), ("cut", "Error")])
def test_a_bad_answer_is_not_kept_and_the_next_address_is_tried(address, tmp_path, kind, cause):
    bad = f"{address}/{kind}/slide.h5"
    with pytest.raises(OSError, match=rf"{kind}/slide.h5 \(.*{cause}\) or .*refusing.* pass it with --spatial"):
        download(bad, "--spatial", fallbacks=[f"{address}/refusing/slide.h5"])
    assert not list(tmp_path.iterdir())
    assert download(bad, "--spatial", fallbacks=[f"{address}/sound/slide.h5"]).read_bytes() == DATA


def test_a_failed_download_leaves_no_bar_in_the_way_of_the_next(address, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    download(f"{address}/cut/first.h5", "--spatial", fallbacks=[f"{address}/sound/second.h5"])
    # Below an open bar, tqdm draws by moving the cursor down and up again.
    assert "second.h5:   0%" in (shown := capsys.readouterr().err)
    assert "\x1b[A" not in shown


def test_a_known_checksum_must_match(address):
    url = f"{address}/sound/slide.h5"
    with pytest.raises(ValueError, match="SHA256"):
        download(url, "--spatial", sha256="0" * 64)
    assert download(url, "--spatial", sha256=hashlib.sha256(DATA).hexdigest()).read_bytes() == DATA
