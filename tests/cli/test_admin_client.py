"""The management commands' HTTP client, against a server that reads a request and then drops the connection."""

import socketserver
import threading

import pytest

from inferry.cli.admin import Admin
from inferry.core.errors import Interrupted, InvalidInput

pytestmark = pytest.mark.in_process


@pytest.fixture
def dropping():
    """Yields a client, and the list of request lines that its server has read."""
    seen = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            seen.append(self.rfile.readline())
            if seen[-1].startswith(b"POST"):
                self.rfile.read()

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Admin(f"http://127.0.0.1:{server.server_address[1]}", None, None, None), seen
        server.shutdown()


def test_a_delete_whose_connection_drops_is_not_sent_again(dropping):
    admin, seen = dropping
    with pytest.raises(Interrupted, match="was lost"):
        admin.call("DELETE", "/models/m")
    assert seen == [b"DELETE /admin/v1/models/m HTTP/1.1\r\n"]


def test_an_error_in_reading_an_upload_is_reported_as_itself(dropping):
    def chunks():
        yield b"a"
        raise InvalidInput("the file has changed")

    with pytest.raises(InvalidInput, match="the file has changed"):
        dropping[0].send("POST", "/bundles", chunks())
