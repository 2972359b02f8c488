"""Send tensors to the identity model over GraphPipe: `python client.py [URI]`."""

import sys

import numpy as np

from inferry import graphpipe


def main(uri="http://127.0.0.1:8000"):
    for sent in (np.eye(3, dtype=np.float32), np.arange(8).reshape(2, 2, 2), np.array([b"any", b"bytes"], object)):
        got = graphpipe.execute(uri, sent)
        unchanged = got.dtype == sent.dtype and np.array_equal(got, sent)
        print(f"{sent.dtype}{list(sent.shape)} came back {'unchanged' if unchanged else f'as {got!r}'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
