"""An archive on the loopback interface, which fails as it is told to."""

import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.sources.archives import mast_files


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        key, archive = self.path.removeprefix("/shots/"), self.server
        archive.requests.append(key)
        fault = archive.faults[key].pop(0) if archive.faults[key] else archive.always
        file = archive.folder / key
        self.close_connection = True
        if fault == "drop":
            return
        body = archive.documents.get(key) or (file.read_bytes() if file.is_file() else None)
        if isinstance(fault, int) or body is None:
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        if fault == "retry after":
            self.send_response(429)
            self.send_header("Retry-After", "3600")
            self.end_headers()
            return
        self.send_response(200)
        if fault == "chunked, cut":
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        elif fault != "no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "stall":
            archive.stalled.set()
            archive.released.wait(60)

    def log_message(self, *_):
        pass


class Archive(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}/shots"
        self.requests, self.faults, self.always, self.documents = [], defaultdict(list), None, {}
        self.stalled, self.released = threading.Event(), threading.Event()


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """Shot 3 is in Zarr format 3; shot 2 in format 2 and the old schema; shot 4 has one group."""
    folder = tmp_path_factory.mktemp("archive")
    mast_files.write(folder / "3.zarr", mast_files.groups())
    mast_files.write(folder / "2.zarr", mast_files.groups(False, "2024"), "zarr2")
    mast_files.write(folder / "4.zarr", {"summary": mast_files.groups()["summary"][["ip"]]})
    return folder


@pytest.fixture
def archive(stores, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Archive(stores) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()
