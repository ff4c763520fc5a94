"""Default exports of scikit-learn, XGBoost and LightGBM predict what those libraries predict."""

import pytest
from support import load

from bench.pipelines import RECIPES, assert_predicts

_ON_GPUS = ["forest_classes", "lightgbm_categories", "svc_probabilities", "table_logistic"]


def check(name):
    trained = RECIPES[name].train()
    assert_predicts(load(trained.model), trained, counts=(100, 1, 0))


@pytest.mark.parametrize("name", [name for name in RECIPES if not name.startswith("catboost")])
def test_an_export_predicts_as_its_library(name):
    check(name)


@pytest.mark.parametrize("name", _ON_GPUS)
def test_on_a_gpu(name, use_device):
    use_device("cuda")
    check(name)
