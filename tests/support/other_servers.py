"""Small loopback stand-ins for Open Inference servers that are not Inferry."""

import contextlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc

from inferry.wire.protobuf import message_class

METADATA = {
    "name": "m",
    "versions": ["9", "10"],
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}, {"name": "s", "datatype": "BYTES", "shape": [-1]}],
    "outputs": [{"name": "y", "datatype": "INT32", "shape": [-1]}],
}


def reply(status, body, *headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = [f"HTTP/1.1 {status} X", f"content-length: {len(data)}", *headers, "", ""]
    return "\r\n".join(head).encode() + data


ANSWER = reply(200, {"outputs": [{"name": "y", "datatype": "INT32", "shape": [1], "data": [7]}]})


@contextlib.contextmanager
def http_server(*answers, pages=None):
    """Gives each POST the next answer, as bytes, and each GET its page. `posts` is what came."""
    pages, posts, answers = pages or {"/v2/models/m": reply(200, METADATA)}, [], iter(answers)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.answer(pages.get(self.path, reply(404, b"<h1>Not Found</h1>")))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            posts.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            self.answer(next(answers))

        def answer(self, data):
            self.close_connection = b" X\r\n" not in data  # What `reply` did not make is the connection's last.
            self.wfile.write(data)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", posts=posts)
        finally:
            server.shutdown()


def message(kind, **fields):
    return message_class(f"inference.{kind}")(**fields).SerializeToString()


@contextlib.contextmanager
def grpc_server(*answers, metadata=None):
    """Has only ModelMetadata and ModelInfer. An answer is bytes, or the trailers with which to be UNAVAILABLE."""
    posts, answers = [], iter(answers)

    def infer(data, context):
        request = message_class("inference.ModelInferRequest").FromString(data)
        posts.append(SimpleNamespace(request=request, headers=dict(context.invocation_metadata())))
        if isinstance(answer := next(answers), dict):
            context.set_trailing_metadata(tuple(answer.items()))
            context.abort(grpc.StatusCode.UNAVAILABLE, "not now")
        return answer

    methods = {
        "ModelInfer": infer,
        "ModelMetadata": lambda *_: metadata or message("ModelMetadataResponse", **METADATA),
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield SimpleNamespace(url=f"grpc://127.0.0.1:{port}", posts=posts)
        finally:
            server.stop(0).wait()
