"""The model that PYTHONPATH has as `features`, behind `http.server` and the graphpipe library."""

import argparse
from http.server import BaseHTTPRequestHandler, HTTPServer

from features import predict
from graphpipe import convert


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = convert.deserialize_request(self.rfile.read(int(self.headers["Content-Length"])))
        body = convert.serialize_infer_response([predict(*request.input_tensors)])
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser()
parser.add_argument("--http-port", type=int)
HTTPServer(("127.0.0.1", parser.parse_known_args()[0].http_port), Handler).serve_forever()
