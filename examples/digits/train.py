"""Train a classifier on scikit-learn's 8x8 digits, and save it beside this script.

python examples/digits/train.py
inferry serve examples/digits
"""

from pathlib import Path

import joblib
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split


def split():
    """Training pixels, test pixels, training digits and test digits."""
    return train_test_split(*load_digits(return_X_y=True), random_state=0)


def main():
    train_pixels, test_pixels, train_digits, test_digits = split()
    forest = RandomForestClassifier(n_estimators=100, random_state=0).fit(train_pixels, train_digits)
    path = Path(__file__).with_name("model.joblib")
    joblib.dump(forest, path)
    print(f"Saved {path.name}: {forest.score(test_pixels, test_digits):.1%} right on digits it has not seen.")


if __name__ == "__main__":
    main()
