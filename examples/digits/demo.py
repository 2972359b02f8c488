"""Serve the trained model, and ask it over HTTP about a digit that it has not seen."""

import json
import urllib.request
from pathlib import Path

from train import split

import inferry


def main():
    _, pixels, _, digits = split()
    for row in pixels[0].reshape(8, 8):
        print("".join(2 * " .:*#"[int(value) // 4] for value in row))

    with inferry.Server(Path(__file__).parent) as server:
        url = f"{server.listen(http_port=0, grpc_port=0).http}/v1/models/digits:predict"
        body = {"instances": [pixels[0].tolist()], "outputs": ["predict", "predict_proba"]}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, json.dumps(body).encode()) as response:
            [answer] = json.load(response)["predictions"]

    print(f"POST {url}")
    print(f"Predicted {answer['predict']} with probability {max(answer['predict_proba']):.2f}. It is a {digits[0]}.")
    print("To keep it serving: .venv/bin/inferry serve examples/digits")


if __name__ == "__main__":
    main()
