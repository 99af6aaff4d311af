import functools
import gc
import http.server
import sys
import threading

import pytest

from mps_recipes.__main__ import main


@pytest.fixture
def recipe(monkeypatch, tmp_path):
    """Return a function that runs ``mps-recipes`` and returns its error, if any. The folder and cache start empty."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPS_PORTS_CACHE", str(tmp_path / "cache"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mps-recipes", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or None

    return run


@pytest.fixture
def served(tmp_path):
    """Yield an empty folder, and the local address at which a web server offers its files."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    gc.collect()  # A failed download's socket would otherwise warn in a later test.
