"""Train a pipeline on a table of numbers, categories and missing values, and save it beside this script.

python examples/homes/train.py
inferry serve examples/homes

The homes are made up, so the example needs no download.
"""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def sales(count=3000):
    """A table of homes, and the price of each."""
    random = np.random.default_rng(0)
    homes = pd.DataFrame(
        {
            "id": np.arange(count),
            "area": random.normal(120, 35, count).clip(30).round(1),
            "tax": random.uniform(600, 4000, count).round(2),
            "zip": random.choice(["01234", "10001", "94107"], count),
            "fence": random.choice(["wood", "wire", "hedge"], count),
        }
    )
    homes["fence"] = homes["fence"].mask(random.random(count) < 0.4)
    prices = (
        2000 * homes["area"] + 30 * homes["tax"] + 90_000 * (homes["zip"] == "94107") + 15_000 * homes["fence"].notna()
    )
    homes["area"] = homes["area"].mask(random.random(count) < 0.05)
    return homes, prices + random.normal(0, 10_000, count)


def main():
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categories = make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((numbers, ["area", "tax"]), (categories, ["zip", "fence"]))
    pipeline = make_pipeline(columns, RandomForestRegressor(50, max_depth=10, random_state=0)).fit(*sales())
    path = Path(__file__).with_name("model.joblib")
    joblib.dump(pipeline, path)
    print(f"Saved {path.name}.")


if __name__ == "__main__":
    main()
