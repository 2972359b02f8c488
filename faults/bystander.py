"""Sends probes and small requests until its input ends, and prints the longest wait of each kind, in ms.

It is a process of its own, so that building and checking large bodies in a scenario does not count as waiting.
"""

import http.client
import select
import sys
import time


def main(address, model):
    connection, longest = http.client.HTTPConnection(address), {"probe": 0, "other": 0}
    requests = {
        "probe": ("GET", "/v2/health/live"),
        "other": ("POST", f"/v1/models/{model}:predict", b'{"instances":[1]}'),
    }
    print("started", flush=True)
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        for kind, request in requests.items():
            began = time.monotonic()
            connection.request(*request)
            with connection.getresponse() as response:
                response.read()
            assert response.status == 200
            longest[kind] = max(longest[kind], time.monotonic() - began)
    print(*(round(1000 * seconds) for seconds in longest.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
