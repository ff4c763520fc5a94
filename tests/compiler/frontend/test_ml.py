"""The operators of `ai.onnx.ml` beside ONNX Runtime, all under `strict`."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import Net, as_held, assert_close, engines, load, normal, onnxruntime_result

import onnxjit

ML = "ai.onnx.ml"
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
NAN = float("nan")


def words(*rows):
    return np.array(rows, object)


def ml_model(operator, x, outputs=1, version=3, **attributes):
    net = Net()
    net.input("x", [None, *x.shape[1:]], x.dtype)
    getattr(net, operator)("x", outputs=outputs, domain=ML, name="model", **attributes)
    model = net.model()
    model.opset_import[1].version = version
    return model


def agrees(operator, x, outputs=1, tolerance=2e-5, **attributes):
    model = ml_model(operator, x, outputs, **attributes)
    session = load(model)
    for rows in (x, x[:1]) if x.ndim > 1 else (x,):
        expected = onnxruntime_result(model, {"x": rows})
        assert_close(session.run(None, {"x": rows}), expected, tolerance, floor=0.1)
    return session


def floats(*shape, seed=0):
    return normal(*shape, seed=seed).ravel().tolist()


GAPS = np.float32([[1, NAN, -2], [0, 0, 0], [NAN, 3, 0.5], [-1, -4, -0.0]])
MANY = list(range(0, 60_000_000, 1_000_003))
NO_VECTORS = {"n_supports": 0, "kernel_params": [0.0] * 3}
FEATURES = [
    ("Scaler", GAPS, {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
    ("Scaler", np.array([[3]]), {"offset": [0.5], "scale": [0.25]}),
    ("Scaler", np.float64([[1e9 + 0.25]]), {"offset": [1e9], "scale": [2.0]}),
    ("Imputer", GAPS, {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": NAN}),
    ("Imputer", GAPS, {"imputed_value_floats": [7.0]}),
    ("Imputer", np.array([[1, -1]]), {"imputed_value_int64s": [5, 6], "replaced_value_int64": -1}),
    ("Binarizer", np.nan_to_num(GAPS), {"threshold": 0.5}),
    *(("Normalizer", np.nan_to_num(GAPS), {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Normalizer", np.array([3, -4]), {"norm": "L2"}),
    ("FeatureVectorizer", np.array([[1, 2, 3], [4, 5, 6]]), {"inputdimensions": [5]}),
    ("FeatureVectorizer", GAPS, {"inputdimensions": [2]}),
    ("OneHotEncoder", np.array([[1, 9], [4, -2]]), {"cats_int64s": [4, 1, -2]}),
    ("OneHotEncoder", np.float32([[1.7, NAN, 0]]), {"cats_int64s": [0, 1]}),
    ("OneHotEncoder", words(["b", "?"], ["ä", ""]), {"cats_strings": ["ä", "b", ""]}),
    ("CategoryMapper", words("a", "z"), {"cats_strings": ["a", "b"], "cats_int64s": [7, 8]}),
    ("CategoryMapper", np.array([8, 1]), {"cats_strings": ["a", "b"], "cats_int64s": [7, 8]}),
    ("LabelEncoder", words("b", "z"), {"classes_strings": ["a", "b"], "version": 1}),
    ("LabelEncoder", np.array([1, 5, -1]), {"classes_strings": ["a", "b"], "version": 1}),
    ("LabelEncoder", words("b", "z"), {"keys_strings": ["b", "b"], "values_strings": ["1", "2"]}),
    (
        "LabelEncoder",
        np.arange(-3, 40),
        {"keys_int64s": range(0, 30, 2), "values_floats": floats(15)},
    ),
    (
        "LabelEncoder",
        np.array([*MANY, -1, 5, 2**62, MANY[-1] + 1]),
        {"keys_int64s": MANY[::-1], "values_int64s": range(len(MANY)), "default_int64": 99},
    ),
    (
        "LabelEncoder",
        GAPS,
        {"keys_floats": [NAN, 0.0, 3.0], "values_strings": ["nan", "zero", "three"], "version": 4},
    ),
    (
        "LabelEncoder",
        np.float64([0.1, 0.2]),
        {
            "keys_tensor": numpy_helper.from_array(np.float64([0.1, 0.3])),
            "values_tensor": numpy_helper.from_array(np.array([4, 5])),
            "default_tensor": numpy_helper.from_array(np.array([-7])),
            "version": 4,
        },
    ),
    ("LinearRegressor", normal(5, 3), {"coefficients": floats(3)}),
    ("SVMRegressor", normal(5, 3), {"coefficients": floats(3), "rho": [0.5], **NO_VECTORS}),
]


@pytest.mark.parametrize(("operator", "x", "attributes"), FEATURES)
def test_features_and_encoders(operator, x, attributes):
    agrees(operator, x, **attributes)


def test_an_unknown_category_is_an_error_where_the_model_asks_for_that():
    x = words(["a"], ["z"])
    session = load(ml_model("OneHotEncoder", x, cats_strings=["a"], zeros=0))
    with pytest.raises(onnxjit.Error, match=r"'model' failed on input 'x'.*none of its categories"):
        session.run(None, {"x": x})
    assert session.run(None, {"x": x[:1]})[0].tolist() == [[[1]]]


def chances(*shape):
    """Small weights, whose sums suit the probit."""
    return (0.02 + abs(normal(*shape)) / 50).ravel().tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    x, common = abs(normal(9, 4)), {"post_transform": transform, "tolerance": 1e-3}
    for count in (1, 3, 11):
        weights = {"coefficients": chances(count, 4), "intercepts": chances(count)}
        agrees("LinearRegressor", x, targets=count, **weights, **common)
        if (count, transform) == (1, "PROBIT"):  # ONNX Runtime leaves half of its scores unwritten
            continue
        labels = [f"c{n}" for n in range(max(count, 2))]
        agrees("LinearClassifier", x, 2, classlabels_strings=labels, **weights, **common)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel, cpu_and_gpu):
    x, common = normal(9, 4), {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 2.0]}
    common |= {"support_vectors": floats(8, 4, seed=1), "tolerance": 2e-4}
    agrees("SVMRegressor", x, n_supports=8, coefficients=floats(8), rho=[0.1], **common)
    counts, pairs = ([3, 5], 1) if kernel in ("LINEAR", "POLY") else ([2, 1, 3, 2], 6)
    common |= {"coefficients": floats(len(counts) - 1, 8), "rho": floats(pairs)}
    common |= {"vectors_per_class": counts, "classlabels_ints": range(5, 5 + len(counts))}
    agrees("SVMClassifier", x, 2, **common)
    agrees("SVMClassifier", x, 2, prob_a=floats(pairs, seed=2), prob_b=floats(pairs), **common)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_the_transforms_of_a_support_vector_machine(transform):
    x, common = normal(9, 4), {"post_transform": transform, "kernel_params": [0.0, 0.0, 0.0]}
    for classes in (2, 3):
        common["classlabels_ints"] = range(classes)
        agrees("SVMClassifier", x, 2, coefficients=floats(classes, 4), rho=[0.1], **common)
        vectors = {"support_vectors": floats(classes, 4), "vectors_per_class": [1] * classes}
        agrees("SVMClassifier", x, 2, coefficients=floats(6), rho=floats(3), **vectors, **common)


MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = [-np.inf, -1.5, -0.0, 0.0, 1e-42, 0.1, 1.0, 2.0, np.inf]


def rows_at_edges(count, dtype=np.float32, features=5):
    values = np.array([*EDGES, NAN], np.float32).astype(dtype)
    near = np.concatenate([values, *(np.nextafter(values[1:-2], to) for to in (9, -9))])
    return np.random.default_rng(0).choice(as_held(near), (count, features))


def random_trees(prefix, trees, targets, seed=0, splits=12, modes=MODES, weigh=None, features=5):
    """Unbalanced trees whose ids are in no order. A leaf votes for every target, or its tree's."""
    random, nodes, votes = np.random.default_rng(seed), [], []
    for tree in range(trees):
        ids, leaves, children = random.permutation(2 * splits + 1), [0], {}
        for count in range(random.integers(splits + 1)):
            children[leaves.pop(-1 if tree % 2 else random.integers(len(leaves)))] = new = (
                2 * count + 1,
                2 * count + 2,
            )
            leaves += new
        for node in sorted([*children, *leaves]):
            mode = random.choice(modes) if node in children else "LEAF"
            test = random.integers(features), random.choice(EDGES), random.integers(2)
            nodes.append((tree, ids[node], mode, *test, *ids[list(children.get(node, (0, 0)))]))
        own = range(targets) if seed % 2 else [tree % targets]
        weigh = weigh or (lambda: random.integers(-64, 64) / 64)
        votes += [(tree, ids[leaf], target, weigh()) for leaf in leaves for target in own]
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids"
    columns = [f"nodes_{x}" for x in (*names.split(), "falsenodeids")]
    columns += [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    lists = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return {name: np.array(x).tolist() for name, x in zip(columns, lists, strict=True)}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_mode_at_every_edge(dtype, any_device):
    for seed, targets in ((0, 1), (1, 13), (2, 3)):
        trees = random_trees("target", 19, targets, seed)
        agrees("TreeEnsembleRegressor", rows_at_edges(147, dtype), n_targets=targets, **trees)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_and_base_values(aggregate):
    for seed, targets in ((0, 1), (1, 2), (2, 4)):
        trees = random_trees("target", 4, targets, seed) | {"base_values": floats(targets)}
        agrees(
            "TreeEnsembleRegressor",
            rows_at_edges(30),
            n_targets=targets,
            aggregate_function=aggregate,
            **trees,
        )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_transforms_of_trees(transform):
    random, x = np.random.default_rng(0), rows_at_edges(30)
    positive = lambda: random.uniform(0.01, 0.2)  # noqa: E731
    for targets, weigh in itertools.product((1, 3), [positive] + [None] * (transform != "PROBIT")):
        common = {"post_transform": transform, "tolerance": 1e-3}
        trees = random_trees("target", 4, targets, 1, weigh=weigh)
        agrees("TreeEnsembleRegressor", x, n_targets=targets, **trees, **common)
        if targets == 1 and weigh and transform in ("LOGISTIC", "PROBIT"):
            continue  # see the next test
        for base in ([], [0.1] * targets):
            trees = random_trees("class", 4, targets, 1, weigh=weigh) | (
                {"base_values": base} if base else {}
            )
            labels = [7, 3, 5][: max(targets, 2)]
            agrees("TreeEnsembleClassifier", x, 2, classlabels_int64s=labels, **trees, **common)


@pytest.mark.parametrize(
    ("ids", "weights", "transform", "chances"),
    [
        ([0, 0], [0.2, 0.7], "LOGISTIC", [0.5498, 0.6682]),
        ([0, 0], [0.6, 0.7], "PROBIT", [0.2533, 0.5243]),
        ([1, 0], [0.2, -0.7], "NONE", [0.2, 0]),
    ],
)
def test_of_two_classes_the_likelier_is_the_label(ids, weights, transform, chances):
    """ONNX Runtime compares a positive logit with 0.5, or gives a position in place of a label."""
    tree = {n.replace("target_", "class_"): x for n, x in chain(1, [0]).items() if n != "n_targets"}
    tree |= {"class_ids": ids, "class_weights": weights, "post_transform": transform}
    x = np.float32([[0], [1]])
    model = ml_model("TreeEnsembleClassifier", x, 2, classlabels_int64s=[7, 3], **tree)
    labels, scores = load(model).run(None, {"x": x})
    assert labels.tolist() == [3, 3] and scores[:, 1] == pytest.approx(chances, abs=1e-3)


def test_a_batch_has_the_bits_of_its_rows_at_any_thread_count():
    random, x = np.random.default_rng(0), normal(3001, 300)
    trees = random_trees("target", 37, 1, modes=MODES[:1], weigh=random.normal, features=300)
    model = ml_model("TreeEnsembleRegressor", x, n_targets=1, **trees)
    (one,), (two,) = (load(model, threads=n).run(None, {"x": x}) for n in (1, 2))
    session = load(model)
    alone = [session.run(None, {"x": x[i : i + 1]})[0] for i in range(20)]
    assert one.tobytes() == two.tobytes() and np.concatenate(alone).tobytes() == one[:20].tobytes()
    assert_close([one], onnxruntime_result(model, {"x": x}), floor=1)


def chain(depth, thresholds, **changes):
    """One tree in which node 2n goes to the leaf 2n + 1, of the value n, or on to the next."""
    inner = [n % 2 == 0 and n < 2 * depth for n in range(2 * depth + 1)]
    leaves = [n for n, is_inner in enumerate(inner) if not is_inner]
    return {
        "nodes_treeids": [0] * len(inner),
        "nodes_nodeids": range(len(inner)),
        "nodes_modes": ["BRANCH_LEQ" if is_inner else "LEAF" for is_inner in inner],
        "nodes_featureids": [0] * len(inner),
        "nodes_values_as_tensor": numpy_helper.from_array(
            np.repeat(np.float64([*thresholds, 0]), 2)[:-1]
        ),
        "nodes_truenodeids": [n + 1 for n in range(len(inner))],
        "nodes_falsenodeids": [n + 2 for n in range(len(inner))],
        "target_treeids": [0] * len(leaves),
        "target_nodeids": leaves,
        "target_ids": [0] * len(leaves),
        "target_weights": [float(n) for n in range(len(leaves))],
        "n_targets": 1,
    } | changes


def test_a_tree_may_be_thousands_deep():
    x = np.float32([[-1], [0.5], [2998.5], [5000], [NAN]] * 3)
    session = load(ml_model("TreeEnsembleRegressor", x, **chain(3000, range(3000))))
    assert session.run(None, {"x": x})[0].ravel().tolist() == [0, 1, 2999, 3000, 3000] * 3


def test_float64_thresholds_are_compared_exactly():
    below, above = 0.1, float(np.float32(0.1)) + 1e-12
    for x, expected in ((np.float32([[0.1]]), 1), (np.float64([[0.1]]), 0)):
        session = load(ml_model("TreeEnsembleRegressor", x, **chain(2, [below, above])))
        assert session.run(None, {"x": x})[0].item() == expected


def test_a_tree_too_wide_for_narrow_nodes():
    count, x = 2**18 - 1, np.float32([[0], [77.5], [2**17 - 1]] * 3)
    node = np.arange(count)
    level = np.log2(node + 1).astype(int)
    inner, middle = level < 17, (2 * (node + 1 - 2**level) + 1) * 2.0 ** (16 - level) - 1
    leaves = node[~inner].tolist()
    tree = {
        "nodes_treeids": [0] * count,
        "nodes_nodeids": node.tolist(),
        "nodes_modes": np.where(inner, "BRANCH_LEQ", "LEAF").tolist(),
        "nodes_featureids": [0] * count,
        "nodes_values": middle.tolist(),
        "nodes_truenodeids": (2 * node + 1).tolist(),
        "nodes_falsenodeids": (2 * node + 2).tolist(),
        "target_treeids": [0] * len(leaves),
        "target_nodeids": leaves,
        "target_ids": [0] * len(leaves),
        "target_weights": np.arange(len(leaves), dtype=float).tolist(),
    }
    session = load(ml_model("TreeEnsembleRegressor", x, n_targets=1, **tree))
    assert session.run(None, {"x": x})[0].ravel().tolist() == [0, 78, 2**17 - 1] * 3


def sets(dtype, **changes):
    def tensor(values, kind=dtype):
        return numpy_helper.from_array(np.array(values, kind))

    return {
        "version": 5,
        "n_targets": 2,
        "tree_roots": [0, 2],
        "nodes_modes": tensor([6, 0, 6], np.uint8),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": tensor([0, 0.1, 0]),
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 2],
        "nodes_falseleafs": [1, 1, 1],
        "membership_values": tensor([1, 2, -1.5, NAN, 0, NAN]),
        "leaf_targetids": [0, 1, 0, 1],
        "leaf_weights": tensor([1, 10, 100, 1000]),
    } | changes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_membership_and_leaves_that_trees_share(dtype):
    x = rows_at_edges(300, dtype)
    first = np.where(np.isin(x[:, 0], [1, 2, -1.5]) | np.isnan(x[:, 0]), x[:, 1] <= dtype(0.1), 2)
    votes = np.array([[0, 10], [1, 0], [100, 0]], dtype)
    expected = votes[first] + np.where(x[:, 2:3] == 0, dtype([0, 1000]), dtype([100, 0]))
    session = load(ml_model("TreeEnsemble", x, **sets(dtype)))
    assert_close(session.run(None, {"x": x}), [expected], 0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_falsenodeids": [2, 0, 0, 0, 0]}, "node [02] of tree 0 is part of a cycle"),
        ({"nodes_truenodeids": [1, 0, 2, 0, 0]}, "node 2 of tree 0 is part of a cycle"),
        ({"nodes_truenodeids": [1, 0, 9, 0, 0]}, "node 2 of tree 0 has the child 9"),
        ({"nodes_featureids": [0, 0, 3, 0, 0]}, "node 2 of tree 0 tests feature 3"),
        ({"nodes_featureids": [-1, 0, 0, 0, 0]}, "node 0 of tree 0 tests feature -1"),
        ({"nodes_nodeids": [0, 1, 2, 3, 3]}, "node 3 of tree 0 is defined twice"),
        ({"target_ids": [0, 5, 0]}, "node 3 of tree 0 votes for target 5"),
        ({"target_nodeids": [1, 3, 8]}, "node 8 of tree 0 has a weight, but does not exist"),
        ({"nodes_featureids": [0]}, "5 nodes_treeids, but 1 nodes_featureids"),
        ({"nodes_modes": ["BRANCH_NEAR"] * 5}, "'BRANCH_NEAR' is unknown"),
    ],
)
def test_a_malformed_tree_is_an_error_on_loading(changes, cause):
    with pytest.raises(onnxjit.Error, match=f"'model' .*{cause}"):
        load(ml_model("TreeEnsembleRegressor", normal(1, 3), **chain(2, [0, 1], **changes)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [0, 0, 3]}, "node 0 is part of a cycle"),
        ({"nodes_falsenodeids": [2, 4, 2]}, "node 1 has the child 4"),
        ({"tree_roots": [3]}, "its root 3"),
    ],
)
def test_a_malformed_ensemble_of_the_newest_form(changes, cause):
    with pytest.raises(onnxjit.Error, match=f"'model' .*{cause}"):
        load(ml_model("TreeEnsemble", normal(1, 3), **sets(np.float32, **changes)))


def test_the_code_of_an_ensemble_does_not_grow_with_it():
    def objects(count):
        trees = random_trees("target", count, 1, modes=MODES[:1])
        session = load(ml_model("TreeEnsembleRegressor", normal(1, 5), n_targets=1, **trees))
        assert engines(session).count("forest") == 1
        return onnxjit.api.state.state_of(session).variants.latest.plan.devices[0].module.objects

    assert objects(20) == objects(200)


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [5, 2, 9]}, {"classlabels_strings": ["b", "a"]}]
)
def test_zipmap_gives_dicts_with_sorted_keys(labels):
    x = normal(4, len(*labels.values()))
    model = ml_model("ZipMap", x, **labels)
    session, (expected,) = load(model), onnxruntime_result(model, {"x": x})
    for _ in range(2):
        (got,) = session.run(None, {"x": x})
        assert got == expected and list(got[0]) == list(expected[0])
    assert session.run(None, {"x": x[:0]}) == [[]]


FLOAT, INT64, STRING = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.STRING


@pytest.mark.parametrize(
    ("operator", "types", "value", "attributes"),
    [
        (
            "DictVectorizer",
            (STRING, FLOAT),
            {"b": 2.5, "z": 1.0},
            {"string_vocabulary": ["a", "b"]},
        ),
        ("DictVectorizer", (INT64, STRING), {4: "x"}, {"int64_vocabulary": [4, 3]}),
        ("CastMap", (INT64, FLOAT), {4: 1.5, 1: -2.5}, {"cast_to": "TO_INT64"}),
        (
            "CastMap",
            (INT64, FLOAT),
            {2: 1.5},
            {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 3},
        ),
        ("CastMap", (INT64, STRING), {2: "1.5", 7: "2"}, {"map_form": "SPARSE", "max_map": 4}),
    ],
)
def test_maps_as_inputs(operator, types, value, attributes):
    net, kind = Net(), helper.make_tensor_type_proto(types[1], [])
    net.graph.input.add(name="x", type=helper.make_map_type_proto(types[0], kind))
    getattr(net, operator)("x", domain=ML, name="model", **attributes)
    session = net.session()
    by_hand = {"{4: 'x'}": words(["x", ""]), "{2: '1.5', 7: '2'}": np.float32([[0, 0, 1.5, 0]])}
    # ONNX Runtime's Python API takes no map from integers to strings.
    expected = (
        [by_hand[str(value)]]
        if types[1] == STRING
        else onnxruntime_result(net.model(), {"x": value})
    )
    assert_close(session.run(None, {"x": value}), expected)
    with pytest.raises(onnxjit.Error, match=r"'model'.*input 'x'.*one dict"):
        session.run(None, {"x": [1, 2]})
