from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from marks import alone

import hpctensor as ht

COLUMNS = {
    "Who": ["a", " b", "a", None],
    "id": [7, None, 7, 8],
    "^t.*$": [datetime(2023, 1, 1, hour, tzinfo=UTC) for hour in (1, 2, 1, 3)],
    "fare": [1.5, 2.0, 3.0, float("nan")],
}
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas with an index": lambda columns: pd.DataFrame(columns).set_index(["Who", "^t.*$"]),
    "pandas with nullable types": lambda columns: pd.DataFrame(columns).convert_dtypes().astype({"Who": "category"}),
    "pandas of objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "arrow": pa.table,
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_on_process_0_is_read_like_a_file(read, cells, comm, kind):
    modes = {"who": "who", "id": "id", "hour": {"column": "^t.*$", "part": "hour"}}
    data = FRAMES[kind](COLUMNS) if comm.is_root else None
    dataset = read(data=data, modes=modes, value={"sum": "fare"}, timezone="Europe/Oslo")
    assert cells(dataset) == {("a", 7, 2): 4.5}
    assert dataset.tensors[0].left_out == {"empty who": 1, "empty id": 1}


@alone
def test_a_wide_frame_is_fitted():
    matrix = np.outer([1, 2, 3], [1.0, 0.5])
    frame = pd.DataFrame(matrix, index=pd.Index(["x", "y", "z"], name="id"), columns=[2020, 2021])
    model = ht.fit(frame, rank=1, modes={"id": "id", "year": {"across": "rest"}}, backend="numpy")
    assert (model.labels["id"].tolist(), model.labels["year"].tolist()) == (["x", "y", "z"], [2020, 2021])
    np.testing.assert_allclose(model.factors["id"] * model.weights["x"] @ model.factors["year"].T, matrix, atol=1e-3)


@pytest.mark.parametrize(
    ("data", "modes", "words"),
    [
        (pl.DataFrame(COLUMNS), None, "is a table. Have `modes` list its columns"),
        (np.eye(2), {"a": "a", "b": "b"}, "it needs a table"),
        (None, {"a": "a", "b": "b"}, "it needs a table"),
        (pd.DataFrame(COLUMNS), {"a": "who", "b": "far"}, 'The nearest is "fare"'),
        (pd.DataFrame(COLUMNS), {"a": "id", "b": {"column": "who", "every": 1}}, 'data, row 0: who "a" is not a'),
        (pl.DataFrame({"a": [[1]], "b": [1]}), {"a": "a", "b": "b"}, "cannot be read"),
    ],
)
def test_mistakes_are_named(refusal, data, modes, words):
    assert words in refusal(data=data, modes=modes)
