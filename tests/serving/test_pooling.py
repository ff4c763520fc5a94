"""The files of sentence-transformers decide how a text's vectors become one."""

import json

import numpy as np
import pytest

from onnxjit.errors import InvalidArgument
from onnxjit.generation.folder import Folder
from onnxjit.serving.openai.pooling import Pooling

ROWS = np.float32([[3, 4], [1, 8], [2, 0], [6, 4], [np.nan, 99]])
"""Four tokens and padding."""


def pooling(folder, config, *others, path="pool", is_pooled=False):
    kinds = {"Transformer": "", "Pooling": path} | dict.fromkeys(others, "")
    modules = [{"type": f"sentence_transformers.models.{x}", "path": kinds[x]} for x in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text(json.dumps(config))
    return Pooling(Folder(folder), is_pooled, is_decoder=False)


@pytest.mark.parametrize(
    ("config", "others", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, (), [3, 4]),
        ({"pooling_mode_cls_token": True}, ("Normalize",), [0.6, 0.8]),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, (), [6, 8, 6, 4]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, (), [6, 8]),
        ({"pooling_mode": ["weightedmean", "cls"]}, (), [3.5, 3.6, 3, 4]),
    ],
)
def test_the_modes(config, others, expected, tmp_path):
    found = pooling(tmp_path, config, *others).vector(ROWS, 4, None)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_without_the_files_it_warns_of_what_it_assumes(tmp_path):
    with pytest.warns(UserWarning, match="'lasttoken'"):
        found = Pooling(Folder(tmp_path), False, is_decoder=True).vector(ROWS, 3, None)
    assert found.tolist() == [1, 0]


def test_a_pooled_output_has_been_through_every_module(tmp_path):
    assert pooling(tmp_path, {}, "Dense", is_pooled=True).vector(ROWS[1], 1, None).tolist() == [
        1,
        8,
    ]


@pytest.mark.parametrize(
    ("config", "others", "path", "cause"),
    [
        ({}, ("Dense",), "pool", "Dense module"),
        ({"pooling_mode": "median"}, (), "pool", "'median'"),
        ({}, (), "../pool", "not in it"),
        ({}, (), None, "Cannot read modules.json"),
    ],
)
def test_what_cannot_be_followed_is_refused(config, others, path, cause, tmp_path):
    with pytest.raises(InvalidArgument, match=cause):
        pooling(tmp_path, config, *others, path=path)
