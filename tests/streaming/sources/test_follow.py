"""Files that arrive: each is taken once and whole, and what is left out is named."""

import shutil
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import reconstruct

import hpctensor as ht
from hpctensor.config import read_yaml
from hpctensor.streaming import run
from hpctensor.streaming.sources import read_ahead, watch
from hpctensor.streaming.sources.slicing import without_strays

HEADER = "when,who,what,amount\n"


def rows(*days, count=40):
    lines = []
    for day in days:
        rng, date = np.random.default_rng(abs(day)), np.datetime64("2023-01-01") + day
        lines += [f"{date} 08:00,u{rng.integers(6)},{rng.integers(4)},{rng.integers(1, 9)}\n" for _ in range(count)]
    return "".join(lines)


def config_for(folder, day=None, stream=None, **keys):
    modes = {"who": "who", "what": "what", "day": {"column": "when", "every": "1d", **(day or {})}}
    return {
        "rank": 2,
        "backend": "numpy",
        "starts": 1,
        "solver": {"max_iterations": 10},
        "tensors": {"x": {"path": folder / "in" / "*", "loss": "poisson", "modes": modes, **keys}},
        "stream": {"mode": "day", "warmup": 3, **(stream or {})},
    }


@pytest.fixture
def follow(folder, comm, monkeypatch):
    """Follows a folder. Whenever the stream has nothing to do, the next event happens: a file's text is appended."""
    monkeypatch.setattr(watch, "_open_for_writing", set)
    (folder / "in").mkdir(exist_ok=True)

    def start(events, config=None, **settings):
        events, config = list(events), config or config_for(folder)
        config = config | {"output": folder / "m.h5"}

        def wait(seconds):
            if seconds and not events:
                raise ht.Interrupted
            if seconds and callable(event := events.pop(0)):
                event()
            elif seconds and comm.is_root:
                with (folder / "in" / event[0]).open("a") as file:
                    file.write(event[1])

        monkeypatch.setattr(run, "_wait", wait)
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            with pytest.raises(ht.Interrupted):
                ht.stream(config, follow=True, **settings)
            monkeypatch.setattr(run, "_wait", lambda _: None)
            return ht.stream(config, **settings), comm.broadcast([str(notice.message) for notice in notices])

    return start


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("keys", [{}, {"value": {"mean": "amount"}, "loss": "gaussian"}])
def test_files_that_arrive_give_the_model_of_a_replay(keys, folder, follow):
    whole = rows(0, 1, 2, 3, 5, 6, 7).splitlines(keepends=True)
    events = [(f"{n}.csv", HEADER + "".join(whole[100 * n : 100 * n + 100])) for n in range(3)]
    model, notices = follow(events, config_for(folder, **keys))
    replay = ht.stream(config_for(folder, **keys))
    assert notices == [] and model.labels["day"].tolist() == [f"2023-01-0{day}" for day in range(1, 9)]
    np.testing.assert_allclose(reconstruct(model), reconstruct(replay), rtol=1e-6, atol=1e-9)
    assert model.summary["stream"]["files"] == 3


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
def test_a_stream_that_went_idle_goes_on_as_if_it_had_waited(folder, follow, comm):
    whole = rows(0, 1, 2, 3, 5, 6, 7).splitlines(keepends=True)
    config = config_for(folder) | {"output": folder / "m.h5"}
    # Each file ends in mid-day, and the first within the warm-up.
    for start in range(0, len(whole), 60):
        if comm.is_root:
            (folder / "in" / f"{start}.csv").write_text(HEADER + "".join(whole[start : start + 60]))
        model = ht.stream(config, idle=0)
        assert model.summary["tensors"]["x"]["sum"] == min(start + 60, len(whole))
    unbroken = ht.stream(config_for(folder), idle=0)
    np.testing.assert_allclose(reconstruct(model), reconstruct(unbroken), rtol=1e-6, atol=1e-9)


@pytest.mark.usefixtures("in_any_job")
def test_bad_files_and_late_rows_are_named_and_do_no_harm(folder, follow):
    events = [
        ("a.csv", HEADER + rows(0, 1, 2, 3)),
        ("b.csv", HEADER + rows(4) + "yesterday,u9,1,1\n"),
        ("c.csv", "other,columns\n1,2\n"),
        ("d.csv", HEADER + rows(4) + rows(1, count=3)),
    ]
    model, notices = follow(events)
    facts = model.summary["stream"]
    assert [name[-5:] for name in facts["rejected_files"]] == ["b.csv", "c.csv"] and "line 42" in notices[0]
    assert facts["late_rows"] == {str(folder / "in" / "d.csv"): 3} and "d.csv: 3 rows for closed" in notices[2]
    assert model.summary["tensors"]["x"]["sum"] == 200 and "u9" not in model.labels["who"]


def test_the_output_and_the_checkpoint_may_lie_in_the_folder_that_is_followed(folder, follow):
    model, notices = follow([("a.csv", HEADER + rows(*range(6)))], output=folder / "in" / "m.h5")
    assert notices == [] and model.summary["stream"]["files"] == 1


def test_lateness_keeps_slices_open(folder, follow):
    events = [("a.csv", HEADER + rows(0, 1, 2, 3)), ("b.csv", HEADER + rows(4) + rows(1, count=3) + rows(0, count=2))]
    model, _ = follow(events, config_for(folder, stream={"lateness": "2d"}))
    assert model.summary["tensors"]["x"]["left_out"] == {"for closed slices": 2}


def test_stray_times_neither_open_nor_close_a_slice(folder, follow):
    events = [
        ("a.csv", HEADER + rows(-5000, -1, 9, 2_000_000, count=1) + rows(0, 1, 2, 3, count=100)),
        ("b.csv", HEADER + rows(30, count=1)),
        ("c.csv", HEADER + rows(20_000, count=100)),
        ("d.csv", HEADER + rows(*range(3, 10), count=100)),
    ]
    model, notices = follow(events)
    tensor = model.summary["tensors"]["x"]
    assert len(model.labels["day"]) == 10 and tensor["sum"] == 1101 and tensor["left_out"] == {"at stray times": 104}
    assert all("stray" in notice for notice in notices)
    (folder / "in" / "c.csv").unlink()
    replay = ht.stream(config_for(folder))
    assert replay.labels["day"].tolist() == model.labels["day"].tolist()
    assert replay.summary["tensors"]["x"]["left_out"] == {"at stray times": 4}


def test_a_long_pause_is_believed_once_two_files_show_it(follow):
    model, notices = follow([(f"{day}.csv", HEADER + rows(day)) for day in (0, 1, 2, 150, 151)])
    assert len(model.labels["day"]) == 152 and notices == []


def test_a_file_is_not_taken_half_written_and_may_grow(folder, follow):
    text = HEADER + rows(0, 1, 2, 3, 4)
    middle, line_end = text.index("2023-01-03") + 30, text.rindex("\n", 0, -300) + 1
    parts = text[:middle], text[middle:line_end], text[line_end:]
    model, notices = follow([("a.csv.tmp", text), *(("a.csv", part) for part in parts)])
    assert notices == [] and model.summary["tensors"]["x"]["sum"] == 200


def test_a_file_that_is_open_or_in_mid_line_waits_and_holds_later_ones_back(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "PATIENCE_SECONDS", 0.0)
    notices = []
    watcher = watch.Watcher([tmp_path / "*"], [], notices.append)
    (tmp_path / "10.csv").write_text("a\n")
    with (tmp_path / "9.csv").open("w") as file:
        print("a", file=file, flush=True)
        assert [watcher.ready({}) for _ in range(3)] == [[], [], []]
        assert len(notices) == 1 and "9.csv is still being written" in notices[0]
    assert [name for name, _ in watcher.ready({})] == [str(tmp_path / "9.csv"), str(tmp_path / "10.csv")]
    (tmp_path / "10.csv").write_text("a\nb")
    assert len(watcher.ready({})) == 1


def test_a_log_that_is_kept_open_does_not_hold_back_its_rotated_files(tmp_path):
    for name in ("log.1", "log2"):
        (tmp_path / name).write_text("a\n")
    with (tmp_path / "log").open("w"):
        assert [name for name, _ in watch.Watcher([tmp_path / "*"], [], print).ready({})] == [str(tmp_path / "log.1")]


def test_a_rewritten_file_is_named_and_not_counted_twice(folder, follow):
    model, notices = follow(
        [("a.csv", HEADER + rows(0, 1, 2, 3)), lambda: (folder / "in/a.csv").write_text(HEADER + rows(3, 2))]
    )
    assert "a.csv was rewritten" in notices[0] and model.summary["tensors"]["x"]["sum"] == 160


def test_coupled_feeds_wait_for_each_other_and_new_labels_get_rows(folder, follow):
    config = config_for(folder, path=folder / "in" / "x*")
    modes = {"day": {"column": "when", "every": "1d"}, "reading": {"across": ["what", "amount"]}}
    config["tensors"]["y"] = {"path": folder / "in" / "y*", "modes": modes}
    events = [("x1", HEADER + rows(*range(6))), ("y1", HEADER + rows(*range(1, 7)))]
    model, notices = follow([*events, ("x2", HEADER + rows(6).replace("u1", "a"))], config)
    assert notices == [] and len(model.labels["day"]) == 7 and model.summary["tensors"]["y"]["nonzeros"] == 12
    assert model.labels["who"][0] == "a" and model.factors["who"][0].any()
    assert model.summary["tensors"]["y"]["sum"] == pytest.approx(ht.stream(config).summary["tensors"]["y"]["sum"])


def test_tensor_files_arrive_too(folder, follow):
    config = config_for(folder, modes=["a", "b", "day"])
    events = [(f"{t}.tns", f"1 1 {t} 2\n2 {t} {t} 3\n") for t in (1, 2, 3, 5)]
    model, _ = follow(events, config)
    assert model.labels["day"].tolist() == [1, 2, 3, 4, 5] and model.summary["tensors"]["x"]["sum"] == 20


@given(st.lists(st.tuples(st.integers(1, 400), st.integers(1, 3000)), min_size=1, max_size=30))
def test_few_rows_are_ever_called_strays(slices):
    gaps, counts = np.array(slices).T
    kept = counts[without_strays(np.cumsum(gaps).astype(float), counts, step=1.0)]
    assert len(kept) and counts.sum() - kept.sum() <= 2 * max(3, 0.01 * counts.sum(), 0.05 * counts.max())


@pytest.mark.slow
def test_the_monthly_taxi_files_give_a_model_as_good_as_a_replay(shared, folder, follow):
    months = sorted((shared / "data/taxi").glob("green_tripdata_*"))
    settings = {"path": folder / "in" / "*.gz", "starts": 2}
    config = read_yaml((shared / "configs/taxi-stream.yaml").read_text(), "")
    model, _ = follow([lambda month=month: shutil.copy(month, folder / "in") for month in months], config, **settings)
    replay = ht.stream(config, **settings)
    assert replay.summary["tensors"]["trips"]["loss_per_event"] < 3.13
    assert model.labels["day"].tolist() == replay.labels["day"].tolist()
    trips = model.summary["tensors"]["trips"]
    assert trips["sum"] + trips["left_out"]["for closed slices"] == 270_452
    # The warm-ups start differently, and their local minima lie up to 1% apart, either way.
    assert np.mean(model.stream["local_loss"]) < 1.01 * np.mean(replay.stream["local_loss"])


@pytest.mark.parametrize("key", ["output", "checkpoint"])
def test_a_file_that_waits_to_be_taken_is_never_replaced(folder, key):
    (path := folder / "in" / "a.csv").parent.mkdir()
    path.write_text(text := HEADER + rows(0, 1, 2, 3))
    destination = {"output": path} if key == "output" else {"checkpoint": {"path": path}}
    with pytest.raises(ht.InputError, match=r"a\.csv is an input"):
        ht.stream(config_for(folder), idle=0, overwrite=True, restart=True, **destination)
    assert path.read_text() == text


def test_a_slice_that_is_refused_in_the_warm_up_is_not_fitted_as_zeros(folder, follow):
    cells = [f"{a} {b} {t} {a * b + t}\n" for t in range(1, 7) for a in (1, 2) for b in (1, 2, 3)]
    del cells[7]  # The gamma loss admits no zero.
    model, notices = follow([("a.tns", "".join(cells))], config_for(folder, modes=["a", "b", "day"], loss="gamma"))
    assert model.summary["stream"]["rejected_slices"] == [2] and "counts as missing" in notices[0]
    assert model.factors["day"].any(axis=1).tolist() == [True, False, True, True, True, True]


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("keys", [{"where": {"what": {"not": [3]}}}, {"value": {"mean": "amount"}, "loss": "gaussian"}])
def test_a_backlog_that_is_read_together_gives_what_single_files_do(keys, folder, comm, monkeypatch):
    texts = [rows(n // 3, count=20 + n).replace("u0", f"new{n}") for n in range(30)]
    texts[2] += "2023-01-01 08:00,,1,1\n"
    texts[20] = "no date,u1,1,1\n"
    texts[9] = "2023-01-04 08:00,,1,1\n"
    if comm.is_root:
        (folder / "in").mkdir()
        for n, text in enumerate(texts):
            (folder / "in" / f"{n}.csv").write_text(HEADER + text)
    parts, part = [], read_ahead.ReadAhead._part
    monkeypatch.setattr(read_ahead.ReadAhead, "_part", lambda *given: parts.append(1) or part(*given))
    with warnings.catch_warnings(action="ignore"):
        together = ht.stream(config_for(folder, **keys), idle=0)
        monkeypatch.setattr(read_ahead, "_LARGEST_BYTES", 0)
        alone = ht.stream(config_for(folder, **keys), idle=0)
    assert len(parts) >= 8 and len(alone.summary["stream"]["rejected_files"]) == 1
    assert together.summary["stream"]["rejected_files"] == alone.summary["stream"]["rejected_files"]
    assert together.summary["tensors"]["x"]["left_out"] == alone.summary["tensors"]["x"]["left_out"] != {}
    np.testing.assert_allclose(reconstruct(together), reconstruct(alone), rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
def test_followed_columns_are_standardized_as_a_fit_would(folder, follow):
    rng = np.random.default_rng(0)
    weather = np.outer(np.sin(np.arange(60)), [5, 0.01, 1]) + np.array([20, 1000, 0]) + rng.normal(0, 1e-4, (60, 3))
    weather[:, 2] = np.where(np.arange(60) < 8, 0, weather[:, 2])
    lines = [f"{day},{','.join(map(repr, row))}\n" for day, row in enumerate(weather.tolist())]
    events = [(f"{n}.csv", "day,heat,pressure,rain\n" + "".join(lines[20 * n : 20 * n + 20])) for n in range(3)]
    config = config_for(folder, loss="gaussian", stream={"decay": 0.9})
    config["tensors"]["x"]["modes"] = {
        "day": {"column": "day", "every": 1},
        "what": {"across": "rest", "standardize": True},
    }
    model, _ = follow(events, config)
    stored = model._content.fitted_to("x").standardization
    assert stored.labels.tolist() == ["heat", "pressure", "rain"]
    np.testing.assert_allclose([stored.means, stored.deviations], [weather.mean(axis=0), weather.std(axis=0)])
    expected = (weather - weather.mean(axis=0)) / weather.std(axis=0)
    np.testing.assert_allclose(reconstruct(model)[-10:], expected[-10:], atol=0.15)
