"""What release 0.3.0 stored, in format version 2, opens whole. Version 1's samples lie beside their readers' tests."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import stored_samples as samples
from oracles import reconstruct

import hpctensor as ht


@pytest.fixture
def unpacked(tmp_path):
    def unpack(name):
        (tmp_path / name).write_bytes(gzip.decompress((Path(__file__).parent / f"stored/0.3.0/{name}.gz").read_bytes()))
        return tmp_path / name

    return unpack


def error(model):
    cells = samples.RATINGS.select("user", "film", "day")
    return np.abs(model.predict(cells) - samples.RATINGS["stars"].to_numpy()).max()


def test_a_tensor_has_its_labels_values_and_weights(unpacked):
    model = ht.fit(unpacked("ratings.h5"), 1, offsets=["user"], ridge=0)
    facts = model.summary["tensors"]["x"]
    assert facts["total_cell_weight"] == samples.RATINGS["votes"].sum()
    assert facts["sum"] == pytest.approx(samples.RATINGS["votes"].to_numpy() @ samples.RATINGS["stars"].to_numpy())
    assert model.labels["day"][0] == "2023-01-02" and error(model) < 0.1


def test_a_model_has_its_offsets_names_and_stability_and_knows_its_data(unpacked):
    model = ht.load(unpacked("ratings.model.h5"))
    assert error(model) < 0.1 and np.diff(model.offsets["x"]["user"]) == pytest.approx([1 / 7] * 13, abs=0.03)
    assert model.component_names == {1: "Taste"} and model.summary["components"][0]["stability"] > 0.9
    assert model.score(samples.RATINGS)["rmse"] < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("name", samples.STOPPED)
def test_a_fit_goes_on(name, unpacked, tmp_path):
    data, keys, _ = samples.STOPPED[name]
    stages = []
    checkpoint = {"path": unpacked(f"{name}.checkpoint")}
    model = ht.fit(data, checkpoint=checkpoint, progress=lambda now: stages.append(now.stage), **keys)
    assert any(stage.startswith("resuming") for stage in stages) and model.status == "converged"
    np.testing.assert_allclose(reconstruct(model), reconstruct(ht.fit(data, **keys)), rtol=0.02, atol=0.02)


def test_a_stream_goes_on(unpacked):
    stream = ht.Stream(checkpoint={"path": unpacked("stream.checkpoint")}, **samples.STREAM)
    assert len(stream) == 7
    for day in range(7, 10):
        stream.update(samples.COUNTS[..., day])
    model = stream.model()
    assert model.stream["observed"].tolist() == samples.COUNTS.sum(axis=(0, 1)).tolist()
    assert np.linalg.norm(reconstruct(model) - samples.COUNTS) < 0.2 * np.linalg.norm(samples.COUNTS)
