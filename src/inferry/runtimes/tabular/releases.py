"""Decides whether a file from another release of its library may be served.

A library can load an older file without an error and then give different results: a forest from scikit-learn 1.3 gives
probabilities above 1. So a file from another minor release is served only if every kind of estimator in it is listed
here. tests/integrations/test_releases.py has each listed release write each listed kind, and compares the results.
"""

import importlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from packaging.version import InvalidVersion, Version

from inferry.core.errors import LoadError
from inferry.core.install_advice import BUILT, NAMED, environment_kind, pip_install

#: A major and a minor version.
Release: TypeAlias = tuple[int, ...]


class Compatibility(NamedTuple):
    """The releases of one library whose files have been tested."""

    package: str
    #: The newest release that has been shown to read the files of older releases.
    newest: Release
    #: By class name, the oldest release whose files give equal results.
    oldest: Mapping[str, Release]


def _since(release: Release, names: str) -> dict[str, Release]:
    return dict.fromkeys(names.split(), release)


_SINCE_1_3 = """
    Pipeline FeatureUnion ColumnTransformer FunctionTransformer
    StandardScaler MinMaxScaler RobustScaler Normalizer PolynomialFeatures PowerTransformer QuantileTransformer
    OneHotEncoder OrdinalEncoder TargetEncoder LabelEncoder LabelBinarizer KNNImputer CountVectorizer
    PCA TruncatedSVD VarianceThreshold SelectKBest KMeans IsolationForest
    LinearRegression Ridge RidgeCV Lasso LassoCV ElasticNet ElasticNetCV SGDRegressor HuberRegressor BayesianRidge
    LogisticRegression LinearDiscriminantAnalysis GaussianNB MultinomialNB BernoulliNB SVC SVR LinearSVC LinearSVR
    KNeighborsClassifier KNeighborsRegressor MLPClassifier MLPRegressor
    DecisionTreeRegressor ExtraTreeRegressor RandomForestRegressor ExtraTreesRegressor
    VotingClassifier VotingRegressor StackingClassifier StackingRegressor OneVsRestClassifier MultiOutputRegressor
    CalibratedClassifierCV _SigmoidCalibration IsotonicRegression TransformedTargetRegressor
    GridSearchCV RandomizedSearchCV
"""
TESTED = {
    "sklearn": Compatibility(
        "scikit-learn",
        (1, 9),
        _since((1, 3), _SINCE_1_3)
        # Before 1.4, a classifier's leaves held counts, where they now hold fractions.
        | _since((1, 4), "DecisionTreeClassifier ExtraTreeClassifier RandomForestClassifier ExtraTreesClassifier")
        # Before 1.5, the weights of the words were kept under a name that later releases ignore.
        | _since((1, 5), "TfidfVectorizer TfidfTransformer")
        | _since((1, 8), "SimpleImputer MissingIndicator MaxAbsScaler RidgeClassifier"),
    ),
    "xgboost": Compatibility("xgboost", (3, 2), _since((1, 7), "Booster")),
    # LightGBM's files hold only their major release, and their trees are text that every release reads alike.
    "lightgbm": Compatibility("lightgbm", (4, 7), {}),
}


class SavedBy(NamedTuple):
    """The release of a library that saved a file."""

    #: A key of `TESTED`.
    library: str
    version: str

    @property
    def is_other_release(self) -> bool:
        if self.version.endswith(".*"):
            return not self._installed.startswith(self.version.removesuffix("*"))
        return _release(self.version) != _release(self._installed)

    def require_compatible(self, path: Path, kinds: Iterable[str]) -> None:
        """Raise `LoadError` unless these kinds of estimator give the same results in the installed release."""
        tested, installed, saved = TESTED[self.library], _release(self._installed), _release(self.version)
        is_covered = saved < installed <= tested.newest
        untested = sorted({kind for kind in kinds if not (is_covered and tested.oldest.get(kind, installed) <= saved)})
        if self.is_other_release and untested:
            raise self.mismatch(path, f"may give other answers for its {', '.join(untested[:5])}")

    def mismatch(self, path: Path, problem: str) -> LoadError:
        package = TESTED[self.library].package
        pin = f"{package}=={self.version}"
        remedies = {
            BUILT: f"Put {pin} in the model's requirements.txt",
            NAMED: f"Run: {pip_install(pin)}",
            "": f"To give the model an environment of its own, put {pin} in a requirements.txt beside it and pass "
            f'--install-requirements, or set python = "PATH" in its settings. Otherwise, run: pip install {pin!r}',
        }
        return LoadError(
            f"{path.name} was saved by {package} {self.version}, and the installed {self._installed} {problem}. "
            f"{remedies[environment_kind()]}; "
            f"or train and save the model again with {self._installed}"
        )

    @property
    def _installed(self) -> str:
        return str(importlib.import_module(self.library).__version__)


def kind_of(estimator: Any) -> str:
    """Return the name of a scikit-learn estimator's class, with any of its settings that later releases ignore."""
    name = type(estimator).__name__
    if name.startswith("LogisticRegression"):  # From 1.8 on, this class computes only multinomial probabilities.
        classes, scheme = len(getattr(estimator, "classes_", ())), getattr(estimator, "multi_class", "auto")
        if scheme == ("ovr" if classes > 2 else "multinomial"):
            return f"{name} with multi_class={scheme!r}"
        if estimator.solver == "liblinear" and classes > 2:
            return f"{name} with solver='liblinear'"
    return name


def _release(version: str) -> Release:
    try:
        return Version(version).release[:2]
    except InvalidVersion:  # The earliest releases recorded no number.
        return (0, 0)
