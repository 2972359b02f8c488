"""moto's S3 server on loopback, behind a filter that records requests and injects faults."""

import contextlib
import logging
import os
import secrets
import socket
import textwrap
import threading

import boto3
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

SECRET_KEY = "dummy-secret-key"
#: The prefixes of the variables that could lead a test to a real cloud.
CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_")


def clear_cloud_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
        monkeypatch.delenv(name)


def scaler(factor):
    """Return the source of a model that multiplies its input."""
    return f"def predict(x: int) -> int:\n    return x * {factor}\n"


class ObjectStore:
    """An S3 server with one new bucket, which is at `url`. Every listing comes in pages of three keys.

    `filters` maps the end of a key to a function that may alter the body of a GET. A shorter body is a cut download.
    """

    def __init__(self):
        self.requests, self.filters, self.failing_status = [], {}, None
        self._app, self._server, self.port = create_backend_app("s3"), None, 0
        self.start()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.bucket = f"bucket{secrets.token_hex(4)}"
        self.url = f"s3://{self.bucket}"
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id="dummy", aws_secret_access_key=SECRET_KEY
        )
        self.client.create_bucket(Bucket=self.bucket)

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1,localhost",
        }

    @property
    def downloads(self):
        """The keys that have been read with GET."""
        return [key for method, key, _ in self.requests if method == "GET" and key]

    @property
    def listings(self):
        return [query for method, key, query in self.requests if method == "GET" and not key]

    def put(self, files, **options):
        for key, content in files.items():
            body = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
            self.client.put_object(Bucket=self.bucket, Key=key, Body=body, **options)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=key)

    def stored_keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def start(self):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._server = make_server("127.0.0.1", self.port, self._respond, threaded=True)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        """Close the port. The objects are still there after `start`."""
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def _respond(self, environ, start_response):
        method, key = environ["REQUEST_METHOD"], environ["PATH_INFO"][1:].partition("/")[2]
        self.requests.append((method, key, environ["QUERY_STRING"]))
        if self.failing_status:
            start_response(self.failing_status, [("Content-Length", "0")])
            return
        if "list-type" in environ["QUERY_STRING"]:
            environ["QUERY_STRING"] += "&max-keys=3"
            for name in ("RAW_URI", "REQUEST_URI"):
                environ[name] += "&max-keys=3"
        body = b"".join(self._app(environ, start_response))
        alter = next((each for end, each in self.filters.items() if method == "GET" and key.endswith(end)), None)
        sent = body if alter is None else alter(body)
        yield sent
        if len(sent) < len(body):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def object_store():
    store = ObjectStore()
    try:
        yield store
    finally:
        store.stop()
