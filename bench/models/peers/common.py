"""What the peers' scripts share: their flags, and bodies that hold one row and nothing else."""

import argparse

import numpy as np
import orjson

_parser = argparse.ArgumentParser()
_parser.add_argument("model")
for _flag in ("--http-port", "--grpc-port", "--batch-size", "--wait-ms"):
    _parser.add_argument(_flag, type=int)
arguments = _parser.parse_args()


def _read_json(body):
    return np.array([orjson.loads(body)], np.float32)


def _write_json(row):
    return orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)


#: From a body to a batch of one row, and from a row of the answer to a body.
read, write = {
    "tiny": (_read_json, _write_json),
    "forest": (_read_json, _write_json),
    "pipeline": (lambda body: np.array([orjson.loads(body)], object), _write_json),
    "image": (lambda body: np.frombuffer(body, np.float32).reshape(1, 3, 224, 224), np.ndarray.tobytes),
    "embed": (lambda body: np.array([body.decode()], object), np.ndarray.tobytes),
}[arguments.model]
