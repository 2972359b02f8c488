"""A web server on loopback, for Inferry to download from."""

import contextlib
import http.server
import threading


class Origin(http.server.ThreadingHTTPServer):
    """`pages` holds, by path, a file's bytes or a function that answers. `seen`: each target and its headers."""

    request_queue_size = 128

    def __init__(self, pages):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.seen = dict(pages), []
        self.port = self.server_address[1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}"


class _Handler(http.server.BaseHTTPRequestHandler):
    timeout = 60

    def do_GET(self):
        self.server.seen.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        page = self.server.pages.get(self.path.partition("?")[0])
        with contextlib.suppress(ConnectionError):
            if callable(page):
                page(self)
            else:
                self.reply(page or b"", 404 if page is None else 200)

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} if headers is None else headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def origin(pages=(), tls=None):
    with Origin(pages) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
