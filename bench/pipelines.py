"""Classical models, trained on seeded data and exported by their libraries' converters as these
come. Each has rows to predict, among them missing values and categories that it has not seen."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

WORDS = [a + b + c for a in "bdkmrst" for b in "aeiou" for c in "lnpx"]
NAMES = np.array(["pear", "äpfel", "fig", "plum"], object)
_CHANCES = 1e-4
"""By how much a probability may differ."""


@dataclass(frozen=True)
class Size:
    rows: int = 240
    features: int = 6
    trees: int = 8


@dataclass(frozen=True)
class Trained:
    estimator: object
    model: onnx.ModelProto
    rows: Callable[[int], object]
    """Gives so many new rows, as the library takes them."""

    def feed(self, rows):
        if isinstance(rows, pd.DataFrame):
            return {x.name: rows[[x.name]].to_numpy() for x in self.model.graph.input}
        return {self.model.graph.input[0].name: rows}


def numbers(count, size, seed):
    return np.random.default_rng(seed).standard_normal((count, size.features), np.float32)


def with_gaps(count, size, seed):
    x = numbers(count, size, seed)
    x[np.random.default_rng(seed + 1).random(x.shape) < 0.1] = np.nan
    return x


def doubles(count, size, seed):
    return np.random.default_rng(seed).standard_normal((count, size.features))


def with_codes(count, size, seed):
    """The first feature is a category. New rows have two more of them."""
    x = with_gaps(count, size, seed)
    x[:, 0] = np.random.default_rng(seed).integers(0, 12 + 2 * bool(seed), count)
    return x


def table(count, size, seed):
    random, x = np.random.default_rng(seed), with_gaps(count, size, seed)
    columns = {f"n{i}": x[:, i] for i in range(3)}
    for name, kinds in (("town", 12), ("colour", 4), ("make", 30)):
        columns[name] = pd.Series(
            random.choice(WORDS[: kinds + 2 * bool(seed)], count), dtype=object
        )
    return pd.DataFrame(columns)


def documents(count, size, seed):
    random = np.random.default_rng(seed)
    words = [*WORDS[: 100 + 40 * bool(seed)], "Bal", "DEN,", "(mix)"]
    return np.array(
        [" ".join(random.choice(words, random.integers(30))) for _ in range(count)], object
    )


def targets(rows, classes):
    """A number for each row, or with classes, its rank among that many."""
    if isinstance(rows, pd.DataFrame):
        y = np.nan_to_num(rows.n0 + rows.n1 * rows.n2) + rows.town.map(WORDS.index).to_numpy() % 3
    elif rows.ndim == 1:
        y = np.array([text.count("a") - text.count("o") + len(text) / 999 for text in rows])
    else:
        x = np.nan_to_num(rows, nan=1.5)
        y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3:].sum(1) / 3
    return np.argsort(np.argsort(y)) * classes // len(y) if classes else y


def by_skl2onnx(estimator, rows):
    if isinstance(rows, pd.DataFrame):
        kinds = {n: StringTensorType if rows[n].dtype == object else FloatTensorType for n in rows}
        return to_onnx(estimator, initial_types=[(n, kind([None, 1])) for n, kind in kinds.items()])
    if rows.ndim == 1:
        return to_onnx(estimator, initial_types=[("X", StringTensorType([None]))])
    return to_onnx(estimator, rows[:1])


def without_zipmap(estimator, rows):
    return to_onnx(estimator, rows[:1], options={"zipmap": False})


def by_onnxmltools(estimator, rows):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    library = type(estimator).__module__.partition(".")[0]
    convert = getattr(onnxmltools, f"convert_{library}")
    return convert(estimator, initial_types=[("X", FloatTensorType([None, rows.shape[1]]))])


def by_catboost(estimator, rows):
    with tempfile.TemporaryDirectory() as folder:
        estimator.save_model(path := str(Path(folder) / "model.onnx"), format="onnx")
        return onnx.load(path)


def for_onnxruntime(model):
    """Its StringNormalizer needs the locale en_US.UTF-8 unless the model names another."""
    for node in model.graph.node:
        if node.op_type == "StringNormalizer":
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    return model


def xgboost(kind, size, **options):
    import xgboost

    return getattr(xgboost, f"XGB{kind}")(n_estimators=size.trees, n_jobs=2, **options)


def lightgbm(kind, size, **options):
    import lightgbm

    return getattr(lightgbm, f"LGBM{kind}")(
        n_estimators=size.trees, n_jobs=2, verbose=-1, **options
    )


def catboost(kind, size):
    import catboost

    quiet = {"verbose": 0, "allow_writing_files": False}
    return getattr(catboost, f"CatBoost{kind}")(iterations=size.trees, thread_count=2, **quiet)


def columns(encoder, last):
    filled = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    parts = [("n", filled, ["n0", "n1", "n2"]), ("c", encoder, ["town", "colour", "make"])]
    return make_pipeline(compose.ColumnTransformer(parts), last)


def scaled(last):
    return make_pipeline(preprocessing.StandardScaler(), last)


def one_hot():
    return preprocessing.OneHotEncoder(handle_unknown="ignore")


def ordinal():
    return preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)


@dataclass(frozen=True)
class Recipe:
    make: Callable[[Size], object]
    classes: int = 0
    data: Callable = numbers
    named: bool = False
    """Whether the classes are strings."""
    fit: tuple = ()
    zipmap: bool = True

    def train(self, size=Size()):
        rows, estimator = self.data(size.rows, size, 0), self.make(size)
        y = targets(rows, self.classes)
        np.random.seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            estimator.fit(rows, NAMES[y] if self.named else y, **dict(self.fit))
            library = type(estimator).__module__.partition(".")[0]
            export = {"sklearn": by_skl2onnx, "catboost": by_catboost}.get(library, by_onnxmltools)
            model = export(estimator, rows) if self.zipmap else without_zipmap(estimator, rows)
            return Trained(estimator, model, lambda n: self.data(n, size, 7))


text, Logistic = feature_extraction.text, linear_model.LogisticRegression
RECIPES = {
    "logistic": Recipe(lambda _: scaled(Logistic()), 2),
    "logistic_no_map": Recipe(lambda _: scaled(Logistic()), 2, zipmap=False),
    "logistic_names": Recipe(lambda _: Logistic(), 4, named=True),
    "logistic_double": Recipe(lambda _: scaled(Logistic()), 3, doubles),
    "linear_svc": Recipe(lambda _: svm.LinearSVC(), 3),
    "ridge": Recipe(lambda _: scaled(linear_model.Ridge())),
    "sgd": Recipe(lambda _: linear_model.SGDClassifier(loss="log_loss"), 3),
    "imputed": Recipe(
        lambda _: make_pipeline(
            impute.SimpleImputer(),
            preprocessing.MinMaxScaler(),
            preprocessing.Normalizer(),
            Logistic(),
        ),
        2,
        with_gaps,
    ),
    "selected": Recipe(
        lambda _: make_pipeline(
            preprocessing.PolynomialFeatures(),
            feature_selection.SelectKBest(k=9),
            decomposition.PCA(4),
            discriminant_analysis.LinearDiscriminantAnalysis(),
        ),
        3,
    ),
    "binned": Recipe(
        lambda _: make_pipeline(preprocessing.KBinsDiscretizer(encode="onehot-dense"), Logistic()),
        2,
    ),
    "bernoulli": Recipe(
        lambda _: make_pipeline(preprocessing.Binarizer(), naive_bayes.BernoulliNB()), 3
    ),
    "gaussian": Recipe(lambda _: naive_bayes.GaussianNB(), 3, named=True),
    "neighbours": Recipe(lambda _: neighbors.KNeighborsClassifier(), 2),
    "kmeans": Recipe(lambda _: cluster.KMeans(3, n_init=1)),
    "mlp": Recipe(lambda _: neural_network.MLPClassifier((8,), max_iter=20), 3, named=True),
    "calibrated": Recipe(lambda _: calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), 3),
    "one_vs_rest": Recipe(lambda _: multiclass.OneVsRestClassifier(Logistic()), 3),
    "svc": Recipe(lambda _: svm.SVC(), 3, named=True),
    "svc_binary": Recipe(lambda _: svm.SVC(kernel="poly"), 2),
    "svc_probabilities": Recipe(lambda _: svm.SVC(probability=True), 3),
    "svc_binary_probabilities": Recipe(lambda _: svm.SVC(kernel="linear", probability=True), 2),
    "svr": Recipe(lambda _: svm.SVR()),
    "one_class": Recipe(lambda _: svm.OneClassSVM()),
    "tree": Recipe(lambda _: tree.DecisionTreeClassifier(), 3, named=True),
    # An odd number of trees has no tie of votes, which each engine's rounding would break its way.
    "forest": Recipe(lambda s: ensemble.RandomForestClassifier(s.trees | 1, n_jobs=2), 2),
    "forest_classes": Recipe(lambda s: ensemble.RandomForestClassifier(s.trees + 1), 4),
    "forest_regressor": Recipe(lambda s: ensemble.RandomForestRegressor(s.trees, n_jobs=2)),
    "extra_trees_double": Recipe(lambda s: ensemble.ExtraTreesRegressor(s.trees), 0, doubles),
    "boosting": Recipe(
        lambda s: ensemble.GradientBoostingClassifier(n_estimators=s.trees), 2, named=True
    ),
    "boosting_classes": Recipe(
        lambda s: ensemble.GradientBoostingClassifier(n_estimators=s.trees), 3
    ),
    "histogram": Recipe(
        lambda s: ensemble.HistGradientBoostingClassifier(max_iter=s.trees), 2, with_gaps
    ),
    "adaboost": Recipe(lambda _: ensemble.AdaBoostClassifier(n_estimators=4), 3),
    "table_logistic": Recipe(lambda _: columns(one_hot(), Logistic()), 2, table, named=True),
    "table_forest": Recipe(
        lambda s: columns(ordinal(), ensemble.RandomForestRegressor(s.trees)), 0, table
    ),
    "tfidf": Recipe(lambda _: make_pipeline(text.TfidfVectorizer(), Logistic()), 2, documents),
    "bigrams": Recipe(
        lambda _: make_pipeline(
            text.CountVectorizer(ngram_range=(1, 2)), naive_bayes.MultinomialNB()
        ),
        3,
        documents,
        named=True,
    ),
    "xgboost": Recipe(lambda s: xgboost("Classifier", s), 2, with_gaps),
    "xgboost_classes": Recipe(lambda s: xgboost("Classifier", s), 3, with_gaps),
    "xgboost_regressor": Recipe(lambda s: xgboost("Regressor", s), 0, with_gaps),
    "lightgbm": Recipe(lambda s: lightgbm("Classifier", s), 2, with_gaps),
    "lightgbm_names": Recipe(lambda s: lightgbm("Classifier", s), 3, with_gaps, named=True),
    "lightgbm_regressor": Recipe(lambda s: lightgbm("Regressor", s), 0, with_gaps),
    "lightgbm_categories": Recipe(
        lambda s: lightgbm("Regressor", s, min_data_per_group=5, cat_smooth=1),
        0,
        with_codes,
        fit=(("categorical_feature", [0]),),
    ),
    "catboost": Recipe(lambda s: catboost("Classifier", s), 2, with_gaps),
    "catboost_names": Recipe(lambda s: catboost("Classifier", s), 3, with_gaps, named=True),
    "catboost_regressor": Recipe(lambda s: catboost("Regressor", s), 0, with_gaps),
}


def _as_array(output):
    """ZipMap's dicts have their labels in order, as the libraries' columns are."""
    return np.array([list(x.values()) for x in output]) if isinstance(output, list) else output


def assert_predicts(session, trained, counts):
    """Holds a session to the library's `predict` and `predict_proba`, on so many rows each.

    The libraries sum in float64, so a label may differ where two classes all but tie.
    """
    estimator, rows = trained.estimator, trained.rows(max(counts))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wanted = np.ravel(estimator.predict(rows))
        chances = estimator.predict_proba(rows) if hasattr(estimator, "predict_proba") else None
    for count in counts:
        outputs = session.run(None, trained.feed(rows[:count]))
        assert {len(output) for output in outputs} == {count}
        got, clear = outputs[0].ravel(), slice(None)
        if chances is not None and count:
            np.testing.assert_allclose(_as_array(outputs[1]), chances[:count], atol=_CHANCES)
            clear = np.diff(np.sort(chances[:count])[:, -2:]).ravel() > 2 * _CHANCES
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted[:count], rtol=1e-4, atol=1e-4)
        else:
            assert got[clear].tolist() == wanted[:count][clear].tolist()
