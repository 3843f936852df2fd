"""A stream that is stopped or killed goes on to the result of an unbroken one."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracles import dense, planted, reconstruct
from rigs import launch

import hpctensor as ht

SETTINGS = {"rank": 2, "backend": "numpy", "starts": 1, "max_iterations": 5, "mode": "mode2", "warmup": 3}


def counts(slices=9):
    rng = np.random.default_rng(0)
    return rng.poisson(dense(planted((6, 5, slices), 2, rng))).astype(float)


def assert_same(model, unbroken):
    np.testing.assert_allclose(reconstruct(model), reconstruct(unbroken), rtol=1e-7, atol=1e-10)
    for name in ("local_loss", "global_loss", "anomaly"):
        np.testing.assert_allclose(model.stream[name], unbroken.stream[name], rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("method", ["running_sums", "rehearsal", "online_gcp"])
def test_a_stop_at_every_slice_changes_nothing(method, folder):
    settings = SETTINGS | {"loss": "poisson", "method": method} | ({} if method == "running_sums" else {"steps": 2})
    stops, reports = 0, []
    while True:
        try:
            model = ht.stream(counts(), output=folder / "m.h5", time_limit="0s", on_slice=reports.append, **settings)
            break
        except ht.Interrupted:
            stops += 1
    assert stops >= 9 and [report["slice"] for report in reports] == list(range(9))
    assert_same(model, ht.stream(counts(), **settings))
    assert [path.name for path in folder.iterdir() if path.name != "m.h5" and not path.name.startswith("m.h5.")] == []


def test_other_settings_or_data_are_refused(tmp_path):
    settings = SETTINGS | {"output": tmp_path / "m.h5"}
    with pytest.raises(ht.Interrupted):
        ht.stream(counts(), time_limit="0s", **settings)
    with pytest.raises(ht.InputError, match=r"stream\.decay was not set"):
        ht.stream(counts(), decay=0.5, **settings)
    with pytest.raises(ht.InputError, match="other data"):
        ht.stream(counts()[::-1], **settings)
    with pytest.raises(ht.InputError, match=r"stream\.mode was mode2"):
        ht.fit(counts(), **{key: settings[key] for key in settings if key not in ("mode", "warmup")})
    assert ht.stream(counts(), decay=0.5, restart=True, **settings).status == "streamed"


def test_a_checkpoint_of_the_first_format_is_resumed(tmp_path):
    shutil.copy(Path(__file__).with_name("format1.checkpoint"), tmp_path / "m.h5.checkpoint")
    reports = []
    model = ht.stream(counts(), output=tmp_path / "m.h5", loss="poisson", on_slice=reports.append, **SETTINGS)
    assert [report["slice"] for report in reports] == [6, 7, 8] and model.summary["tensors"]["x"][
        "sum"
    ] == counts().sum()
    assert np.linalg.norm(reconstruct(model) - counts()) < 0.6 * np.linalg.norm(counts())


def opposed_tensors():
    """The second has no mode of its own, and the opposite sign in one component."""
    a, b, time = planted((6, 5, 12), 2, np.random.default_rng(1))
    return {"x": dense([a, b, time]), "y": dense([a, time], [-3.0, 2.0])}


def opposed_stream(method, path):
    tensors = {"x": {"modes": ["a", "b", "time"]}, "y": {"modes": ["a", "time"]}}
    keys = {"backend": "numpy", "solver": {"method": "lbfgs", "tolerance": 0}, "checkpoint": {"path": path}}
    return ht.Stream({"tensors": tensors}, 2, method=method, warmup=4, **keys)


@pytest.mark.parametrize("method", ["running_sums", "rehearsal"])
def test_a_checkpoint_that_keeps_signs_apart_from_the_factors_is_resumed(method, tmp_path):
    """Version 0.1.0 wrote these files from the first six slices."""
    path = shutil.copy(Path(__file__).with_name(f"signs_{method}.checkpoint"), tmp_path)
    stream, tensors = opposed_stream(method, path), opposed_tensors()
    assert len(stream) == 6
    for time in range(6, 12):
        assert stream.update({name: x[..., time] for name, x in tensors.items()})["local_loss"] < 1e-3
    for name, x in tensors.items():
        assert np.linalg.norm(reconstruct(stream.model(), name) - x) < 0.005 * np.linalg.norm(x)


@pytest.mark.slow
def test_a_kill_loses_no_slice_and_counts_none_twice(tmp_path):
    np.save(tmp_path / "x.npy", counts(60))
    keys = "starts=1", "max_iterations=5", "stream.warmup=3", "checkpoint={every: 0.03s}"
    arguments = ["-m", "hpctensor", "stream", "x.npy", "--rank=2", "--mode=mode2", "--backend=numpy", "--json"]
    arguments += [f"--set={key}" for key in keys]
    with subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        for _ in range(25):
            process.stdout.readline()
        os.kill(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    done = launch(*arguments, processes=2, folder=tmp_path)
    *lines, summary = map(json.loads, done.stdout.splitlines())
    assert lines[0]["slice"] > 0 and lines[-1]["slice"] == 59 and summary["status"] == "streamed"
    assert_same(ht.load(tmp_path / "x.model.h5"), ht.stream(counts(60), **SETTINGS))
    assert "Streamed 60 slices of mode2" in launch("-m", "hpctensor", "info", "x.model.h5", folder=tmp_path).stdout
