"""Fit a linear regression of how far diabetes has progressed after a year, and save it beside this script.

python examples/graphpipe/diabetes/train.py
inferry serve examples/graphpipe/diabetes
python examples/graphpipe/diabetes/client.py

The 442 patients come with scikit-learn. They are from Bradley Efron, Trevor Hastie, Iain Johnstone and Robert
Tibshirani (2004), "Least Angle Regression", Annals of Statistics, 407-499.
"""

from pathlib import Path

import joblib
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import train_test_split


def split():
    """Training patients, test patients, training progress and test progress."""
    return train_test_split(*load_diabetes(return_X_y=True), shuffle=False)


def main():
    train_patients, test_patients, train_progress, test_progress = split()
    regression = LinearRegression().fit(train_patients, train_progress)
    path = Path(__file__).with_name("model.joblib")
    joblib.dump(regression, path)
    print(f"Saved {path.name}: R2 is {regression.score(test_patients, test_progress):.2f} on patients it has not seen.")


if __name__ == "__main__":
    main()
