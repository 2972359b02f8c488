"""Trains small models with whichever releases are installed, and saves each beside its own answers.

It runs in the environment of an older release: `python release_models.py LIBRARY FOLDER`. For each `NAME.SUFFIX` it
writes `NAME.answers`, with the rows, the result of each method and the model's settings as JSON.
"""

import json
import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

RANDOM = np.random.RandomState(0)
NUMBERS = pd.DataFrame(RANDOM.rand(120, 4).round(3) + 0.1, columns=list("abcd"))
GAPPED = NUMBERS.mask(RANDOM.rand(120, 4) < 0.1)
LABELS = pd.DataFrame({"town": RANDOM.choice(["Bern", "Zug", "Chur"], 120), "grade": RANDOM.choice([1, 2, 3], 120)})
MIXED = pd.concat([GAPPED, LABELS], axis=1)
CODED = MIXED.astype({"town": "category", "grade": "category"})
TEXTS = pd.DataFrame({"text": LABELS.town + " grade" + LABELS.grade.astype(str)})
AMOUNT = (3 * NUMBERS.a + NUMBERS.b + LABELS.grade + (LABELS.town == "Zug")).to_numpy()
TWO_CLASSES, THREE_CLASSES = (AMOUNT > 4.7) * 1, np.digitize(AMOUNT, [4, 5.3])
METHODS = ("predict", "predict_proba", "decision_function", "score_samples", "transform")


def sklearn_models():
    """Each with its rows and its target."""
    from sklearn import (
        calibration,
        cluster,
        compose,
        decomposition,
        discriminant_analysis,
        ensemble,
        feature_selection,
        impute,
        linear_model,
        model_selection,
        multiclass,
        multioutput,
        naive_bayes,
        neighbors,
        neural_network,
        pipeline,
        preprocessing,
        svm,
        tree,
    )
    from sklearn.feature_extraction import text

    logistic, ridge, few = linear_model.LogisticRegression, linear_model.Ridge, {"n_estimators": 4}
    regressors = [
        *(
            getattr(linear_model, name)()
            for name in ("LinearRegression", "Ridge", "RidgeCV", "LassoCV", "ElasticNetCV")
        ),
        *(getattr(linear_model, name)() for name in ("SGDRegressor", "HuberRegressor", "BayesianRidge")),
        *(linear_model.Lasso(0.01), linear_model.ElasticNet(0.01), linear_model.PoissonRegressor()),
        *(
            svm.SVR(),
            svm.LinearSVR(),
            neighbors.KNeighborsRegressor(),
            neural_network.MLPRegressor(hidden_layer_sizes=(4,), max_iter=20),
        ),
        *(tree.DecisionTreeRegressor(), ensemble.RandomForestRegressor(**few), ensemble.ExtraTreesRegressor(**few)),
        *(ensemble.GradientBoostingRegressor(**few), ensemble.HistGradientBoostingRegressor(max_iter=4)),
        ensemble.VotingRegressor([("a", ridge()), ("b", ridge(9))]),
        ensemble.StackingRegressor([("a", ridge()), ("b", ridge(9))]),
        compose.TransformedTargetRegressor(ridge(), func=np.log, inverse_func=np.exp),
    ]
    classifiers = [
        *(logistic(), logistic(solver="saga"), linear_model.RidgeClassifier(), linear_model.SGDClassifier("log_loss")),
        *(svm.SVC(), svm.SVC(probability=True), svm.LinearSVC(), discriminant_analysis.LinearDiscriminantAnalysis()),
        *(naive_bayes.GaussianNB(), naive_bayes.MultinomialNB(), naive_bayes.BernoulliNB(binarize=0.5)),
        *(neighbors.KNeighborsClassifier(), neural_network.MLPClassifier(hidden_layer_sizes=(4,), max_iter=20)),
        *(tree.DecisionTreeClassifier(max_depth=3), ensemble.RandomForestClassifier(**few, max_depth=3)),
        *(ensemble.ExtraTreesClassifier(**few, max_depth=3), ensemble.GradientBoostingClassifier(**few)),
        ensemble.HistGradientBoostingClassifier(max_iter=4),
        ensemble.VotingClassifier([("a", logistic()), ("b", logistic(C=9))], voting="soft"),
        ensemble.StackingClassifier([("a", logistic()), ("b", logistic(C=9))]),
        *(calibration.CalibratedClassifierCV(logistic(), method=each, cv=2) for each in ("sigmoid", "isotonic")),
        multiclass.OneVsRestClassifier(logistic()),
        model_selection.GridSearchCV(logistic(), {"C": [1, 2]}, cv=2),
        model_selection.RandomizedSearchCV(logistic(), {"C": [1, 2]}, n_iter=2, cv=2),
    ]
    others = [
        *(getattr(preprocessing, f"{name}Scaler")() for name in ("Standard", "MinMax", "MaxAbs", "Robust")),
        *(preprocessing.StandardScaler(with_mean=False), preprocessing.MinMaxScaler(clip=True)),
        *(preprocessing.Normalizer(), preprocessing.PolynomialFeatures(), preprocessing.PowerTransformer()),
        *(preprocessing.QuantileTransformer(n_quantiles=9), preprocessing.FunctionTransformer(np.log1p)),
        *(decomposition.PCA(2), decomposition.PCA(2, whiten=True), decomposition.TruncatedSVD(2)),
        *(feature_selection.VarianceThreshold(), feature_selection.SelectKBest(k=2)),
        *(cluster.KMeans(2, n_init=1), ensemble.IsolationForest(**few)),
        pipeline.make_pipeline(preprocessing.StandardScaler(), logistic()),
        pipeline.make_union(preprocessing.StandardScaler(), decomposition.PCA(1)),
    ]
    for model in regressors:
        yield model, NUMBERS, AMOUNT
    for model in (*classifiers, *others):
        yield model, NUMBERS, THREE_CLASSES
    for model in classifiers:
        yield model, NUMBERS, TWO_CLASSES
    yield multioutput.MultiOutputRegressor(ridge()), NUMBERS, np.c_[AMOUNT, -AMOUNT]
    for model in (impute.SimpleImputer(), impute.SimpleImputer(add_indicator=True), impute.KNNImputer()):
        yield model, GAPPED, None
    yield impute.SimpleImputer(strategy="most_frequent"), LABELS[["town"]].mask(GAPPED.a.isna()), None
    yield ensemble.HistGradientBoostingRegressor(max_iter=4, categorical_features=[1]), MIXED[["a", "grade"]], AMOUNT
    for model in (tree.DecisionTreeRegressor(max_depth=4), ensemble.HistGradientBoostingRegressor(max_iter=4)):
        yield model, GAPPED, AMOUNT
    for model in (
        *(preprocessing.OneHotEncoder(), preprocessing.OneHotEncoder(drop="first", min_frequency=38)),
        *(preprocessing.OneHotEncoder(handle_unknown="ignore"), preprocessing.OrdinalEncoder()),
        preprocessing.TargetEncoder(),
    ):
        yield model, LABELS, AMOUNT
    for remainder in ("drop", "passthrough"):
        for columns in (["town"], ["town", "grade"]):
            first = compose.make_column_transformer((preprocessing.OneHotEncoder(), columns), remainder=remainder)
            yield pipeline.make_pipeline(first, ridge()), LABELS, AMOUNT
    for vectorizer in (text.CountVectorizer(), text.TfidfVectorizer()):
        yield pipeline.make_pipeline(vectorizer, ridge()), TEXTS, AMOUNT
    # Later releases compute these models' probabilities in another way.
    yield logistic(solver="liblinear"), NUMBERS, THREE_CLASSES
    if "multi_class" in logistic().get_params():
        yield logistic(multi_class="ovr"), NUMBERS, THREE_CLASSES
        yield logistic(multi_class="multinomial"), NUMBERS, TWO_CLASSES


def xgboost_models():
    from xgboost import XGBClassifier, XGBRegressor

    few = {"n_estimators": 4, "n_jobs": 1, "tree_method": "hist"}
    for objective in ("reg:squarederror", "count:poisson", "reg:gamma"):
        yield XGBRegressor(objective=objective, **few), GAPPED, AMOUNT
    yield XGBRegressor(**few), NUMBERS, np.c_[AMOUNT, -AMOUNT]
    yield XGBRegressor(booster="dart", **few), NUMBERS, AMOUNT
    yield XGBRegressor(booster="gblinear", n_estimators=4, n_jobs=1), NUMBERS, AMOUNT
    yield XGBRegressor(enable_categorical=True, **few), CODED, AMOUNT
    yield XGBClassifier(**few), GAPPED, TWO_CLASSES
    yield XGBClassifier(**few), GAPPED, THREE_CLASSES
    yield XGBClassifier(enable_categorical=True, **few), CODED, THREE_CLASSES
    yield XGBRegressor(early_stopping_rounds=3, **few | {"n_estimators": 40}), NUMBERS, AMOUNT


def lightgbm_models():
    from lightgbm import LGBMClassifier, LGBMRegressor

    few = {"n_estimators": 4, "n_jobs": 1, "verbose": -1, "min_child_samples": 4, "min_data_per_group": 4}
    yield LGBMRegressor(**few), CODED, AMOUNT
    yield LGBMClassifier(**few), GAPPED, TWO_CLASSES
    yield LGBMClassifier(**few), CODED, THREE_CLASSES


def catboost_models():
    from catboost import CatBoostClassifier

    quiet = {"verbose": 0, "allow_writing_files": False}
    yield CatBoostClassifier(iterations=4, cat_features=["town"], **quiet), MIXED, THREE_CLASSES


def write(library, folder):
    own_suffixes = {"xgboost": [".json", ".ubj"], "lightgbm": [".txt"], "catboost": [".cbm"]}.get(library, [])
    for number, (model, table, target) in enumerate(globals()[f"{library}_models"]()):
        rows = table["text"] if table is TEXTS else table
        stops_early = getattr(model, "early_stopping_rounds", None)
        try:
            model.fit(
                rows, target, **({"eval_set": [(rows, np.roll(target, 1))], "verbose": False} if stops_early else {})
            )
        except ValueError:
            if getattr(model, "solver", None) == "liblinear":  # From 1.8 on, it takes only two classes.
                continue
            raise
        name = f"{number:03}-{type(model).__name__}"
        joblib.dump(model, folder / f"{name}.joblib")
        for suffix in own_suffixes:
            getattr(model, "booster_", model).save_model(str(folder / f"{name}{suffix}"))
        methods = [each for each in METHODS if hasattr(model, each)][: 2 if own_suffixes else None]
        results = {each: getattr(model, each)(rows) for each in methods}
        answers = {
            key: np.asarray(each.toarray() if hasattr(each, "toarray") else each).tolist()
            for key, each in results.items()
        }
        categorical = table.select_dtypes("category") if library == "xgboost" else {}
        columns = {key: categorical[key].cat.categories.tolist() for key in categorical}
        records = json.loads(table.to_json(orient="records"))
        (folder / f"{name}.answers").write_text(json.dumps({"rows": records, "answers": answers, "columns": columns}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(sys.argv[1], Path(sys.argv[2]))
