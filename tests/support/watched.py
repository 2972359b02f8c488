"""Reads what a server shows of itself: its metrics, and its traces as a collector of our own on loopback gets them."""

import concurrent.futures
import contextlib
import dataclasses
import gzip
import http.server
import json
import re
import threading

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.server import wait_for


@dataclasses.dataclass
class Sample:
    labels: dict
    value: float


def samples(server, name, **labels):
    """Those whose name fits the pattern, and that have these labels."""
    found = [
        Sample({key: json.loads(text) for key, text in re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', pairs)}, float(value))
        for pairs, value in re.findall(rf"(?m)^{name}(\{{.*\}})? (\S+)$", server.get("/metrics").body.decode())
    ]
    return [sample for sample in found if labels.items() <= sample.labels.items()]


def metric(server, name, **labels):
    [sample] = samples(server, name, **labels)
    return sample.value


def outcomes(server, model, **labels):
    found = samples(server, "inferry_requests_total", model=model, **labels)
    return {sample.labels["outcome"]: sample.value for sample in found if sample.value}


@dataclasses.dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    is_server: bool
    failed: bool
    start: int
    end: int
    attributes: dict
    resource: dict


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """`http` and `grpc` are its URLs. `headers` are those of the last export, with its `path` over HTTP."""

    def __init__(self):
        self.spans, self.headers = [], {}

    def trace(self, id, count):
        """Its spans by name, once that many have come."""
        wait_for(lambda: sum(span.trace == id for span in self.spans) >= count, f"{count} spans")
        spans = [span for span in self.spans if span.trace == id]
        assert len(spans) == count, spans
        return {span.name: span for span in spans}

    def Export(self, request, context):
        self.take(request, dict(context.invocation_metadata()))
        return trace_service_pb2.ExportTraceServiceResponse()

    def take(self, request, headers):
        self.headers = headers
        self.spans += [
            Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.kind == span.SPAN_KIND_SERVER,
                span.status.code == span.status.STATUS_CODE_ERROR,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                _values(span.attributes),
                _values(group.resource.attributes),
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]


@contextlib.contextmanager
def collecting():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
            headers = {name.lower(): value for name, value in self.headers.items()} | {"path": self.path}
            collector.take(trace_service_pb2.ExportTraceServiceRequest.FromString(body), headers)
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    over_grpc = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        collector.http = f"http://127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield collector
        finally:
            over_http.shutdown()
            over_grpc.stop(None).wait()


def _values(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}
