"""The preprocessors, against scikit-learn where it has the same."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import preprocessing

from localray import data
from localray.data import preprocessors as pre
from localray.data.preprocessor import PreprocessorNotFittedException

ROWS = [
    {"n": 1, "x": 1.0, "city": "b", "tags": ["a"], "gaps": "a", "big": 2**60 + 1},
    {"n": 2, "x": 2.0, "city": "a", "tags": ["b", "a"], "gaps": None, "big": None},
    {"n": 3, "x": None, "city": "b", "tags": [], "gaps": "b", "big": 3},
    {"n": 3, "x": 6.0, "city": "c", "tags": ["c"], "gaps": "b", "big": 4},
]


def column(preprocessor, name):
    rows = preprocessor.fit_transform(data.from_items(ROWS)).take_all()
    assert [row["big"] for row in rows] == [row["big"] for row in ROWS]
    return [row[name] for row in rows]


def test_scalers_agree_with_scikit_learn(runtime):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": random.normal(-5, 3, 401), "b": random.integers(0, 99, 401), "c": 0.1}
    )
    ds = data.from_pandas(frame).repartition(3).materialize()
    for name in ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"):
        scaler = getattr(pre, name)(list(frame), output_columns=["x", "y", "z"])
        expected = getattr(preprocessing, name)().fit_transform(frame)

        result = scaler.fit_transform(ds).to_pandas()

        np.testing.assert_allclose(result[["x", "y", "z"]], expected, atol=1e-9, err_msg=name)
        pd.testing.assert_frame_equal(result[list(frame)], frame)
        shifted = frame.set_axis(frame.index + 7)
        pd.testing.assert_frame_equal(
            scaler.transform_batch(shifted), result.set_axis(shifted.index)
        )


def test_the_quantiles_of_large_blocks_are_within_their_precision(runtime):
    scaler = pre.RobustScaler(["id"], (0.1, 0.9), quantile_precision=100).fit(data.range(50_000))
    assert list(scaler.stats_.values()) == pytest.approx([5000, 25_000, 45_000], abs=500)


def test_missing_values(runtime):
    assert column(pre.MinMaxScaler(["x"]), "x") == [0, 0.2, None, 1]
    assert column(pre.Normalizer(["n", "x"], "max"), "x") == [1, 1, None, 1]
    assert column(pre.SimpleImputer(["x"]), "x") == [1, 2, 3, 6]
    assert column(pre.SimpleImputer(["x"], "most_frequent"), "x") == [1, 2, 1, 6]
    assert column(pre.SimpleImputer(["gaps"], "most_frequent"), "gaps") == ["a", "b", "b", "b"]
    assert column(pre.SimpleImputer(["new"], "constant", "?"), "new") == ["?"] * 4
    frame = pd.DataFrame({"text": ["a", math.nan], "n": pd.array([1, None], "Int64")})
    filled = pre.SimpleImputer(["text", "n"], "constant", 0.5).transform_batch(frame)
    assert filled.to_dict("list") == {"text": ["a", 0.5], "n": [1, 0.5]}
    with pytest.raises(ValueError, match="fit column 'gaps' because it contains null"):
        column(pre.OrdinalEncoder(["gaps"]), "gaps")


def test_encoders(runtime):
    assert column(pre.OrdinalEncoder(["city"]), "city") == [1, 0, 1, 2]
    assert column(pre.OrdinalEncoder(["tags"]), "tags") == [[0], [1, 0], [], [2]]
    assert column(pre.OrdinalEncoder(["tags"], encode_lists=False), "tags") == [1, 2, 0, 3]
    assert column(pre.OneHotEncoder(["city"]), "city") == np.eye(3)[[1, 0, 1, 2]].tolist()
    frequent = pre.OneHotEncoder(["n"], max_categories={"n": 2})
    assert column(frequent, "n") == [[1, 0], [0, 0], [0, 1], [0, 1]]
    assert frequent.stats_ == {"unique_values(n)": {1: 0, 3: 1}}

    ds, labels = data.from_items(ROWS), pre.LabelEncoder("city", output_column="label")
    encoded = labels.fit_transform(ds).select_columns(["label"])
    assert [row["city"] for row in labels.inverse_transform(encoded).take_all()] == [*"babc"]
    unseen = pa.table({"city": pa.array(["c", "z"]).dictionary_encode()})
    assert labels.transform_batch(unseen)["label"].to_pylist() == [2, None]

    ordered = pd.CategoricalDtype([3, 2, 1], ordered=True)
    frame = pre.Categorizer(["gaps", "n"], {"n": ordered}).fit_transform(ds).to_pandas()
    assert (frame["gaps"].cat.codes.tolist(), frame["n"].dtype) == ([0, -1, 1, 1], ordered)


def test_a_chain_fits_each_step_to_the_one_before(runtime):
    chain = pre.Chain(
        pre.SimpleImputer(["x"]),
        pre.MaxAbsScaler(["x"]),
        pre.OneHotEncoder(["city"]),
        pre.Concatenator(["x", "city", "absent"], "features", np.float32, flatten=True),
    )
    assert chain.fit_status() == "NOT_FITTED"
    with pytest.raises(PreprocessorNotFittedException, match="`fit` must be called"):
        chain.transform(data.from_items(ROWS))

    features = column(chain, "features")

    assert features[2].tolist() == [0.5, 0, 1, 0] and features[2].dtype == np.float32
    restored = data.Preprocessor.deserialize(chain.serialize())
    batch = restored.transform_batch({"x": np.array([math.nan]), "city": np.array(["a"])})
    assert list(batch) == ["features"] and batch["features"][0].tolist() == [0.5, 1, 0, 0]
    assert pre.Chain(chain, pre.StandardScaler(["n"])).fit_status() == "PARTIALLY_FITTED"


def test_a_preprocessor_of_ones_own_can_be_fitted_again(runtime):
    class Centre(data.Preprocessor):
        def _fit(self, ds):
            self.mean_ = ds.mean("id")
            return self

        def _transform_numpy(self, batch):
            batch["id"] -= int(self.mean_)
            return batch

    centre = Centre()
    first = centre.fit_transform(data.range(3))
    with pytest.warns(UserWarning, match="already been called"):
        centre.fit(data.range(11))

    assert first.to_pandas()["id"].tolist() == [-1, 0, 1]
    assert centre.transform_batch(pd.DataFrame({"id": [5]}))["id"].tolist() == [0]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: pre.StandardScaler("a"), "list of names"),
        (lambda: pre.MinMaxScaler(["a"], ["b", "c"]), "length of output_columns"),
        (lambda: pre.Normalizer(["a"], "l3"), "'l1', 'l2' or 'max'"),
        (lambda: pre.SimpleImputer(["a"], "constant"), "fill_value"),
        (lambda: pre.Normalizer(["a"]).transform_batch({"a": ["x"]}), "'a' holds .*string"),
        (
            lambda: pre.Concatenator(["a", "b"], raise_if_missing=True).transform_batch({"a": [1]}),
            "'b'",
        ),
        (lambda: pre.Concatenator(["a", "b"]).transform_batch({"a": [1], "b": [[1]]}), "flatten"),
    ],
)
def test_mistakes_name_their_cause(mistake, words):
    with pytest.raises((TypeError, ValueError, KeyError), match=words):
        mistake()
