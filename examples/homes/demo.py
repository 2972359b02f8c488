"""Serve the trained pipeline, send it an untidy CSV file over HTTP, and compare the answers with scikit-learn's."""

import json
import logging
import urllib.request
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

import inferry

FOLDER = Path(__file__).parent
#: The rows of listings.csv, cleaned up.
CLEAN = pd.DataFrame(
    {
        "area": [142.5, np.nan, np.nan, 88],
        "tax": [1250.5, 3100, np.nan, 980],
        "zip": ["01234", "94107", np.nan, "10001"],
        "fence": ["wood", np.nan, np.nan, "hedge"],
    }
)


def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # The log says which steps run on the fast path.
    listings = (FOLDER / "listings.csv").read_bytes()
    with inferry.Server(FOLDER) as server:
        url = f"{server.listen(http_port=0, grpc_port=0).http}/v1/models/homes:predict"
        print(f"POST {url}\n{listings.decode()}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, listings) as response:
            prices = json.load(response)["predictions"]

    print(CLEAN.assign(price=np.round(prices)).to_string(index=False))
    np.testing.assert_array_equal(prices, joblib.load(FOLDER / "model.joblib").predict(CLEAN))
    print("These prices equal scikit-learn's own for the cleaned rows.")
    print("To keep it serving: .venv/bin/inferry serve examples/homes")


if __name__ == "__main__":
    main()
