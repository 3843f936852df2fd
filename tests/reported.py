"""Planted models for the tests of reports, and ways to read what is drawn of them."""

from dataclasses import replace

import numpy as np

from hpctensor.config import read_yaml
from hpctensor.cp.ktensor import Ktensors, LocalRows, TimeAxis
from hpctensor.io.labels.order import WEEKDAYS
from hpctensor.io.models.fitted import FittedModel, Run, typed
from hpctensor.io.models.settings import settings_from
from hpctensor.labels import Labels
from hpctensor.report import formats
from hpctensor.report.subject import subject_of

MARKUP = '<img src=x.png><b>"&amp;'
MATHS = r"$5 or $\oops"
CONFIG = """output: </pre><script>document.title = 1</script>
tensors:
  t:
    modes:
      hour: {column: at, part: hour}
      week: {column: at, part: hour_of_week}
      month: {column: at, part: month}
      miles: {column: miles, every: 0.5}
      place: {columns: [lat, long], every: 0.002}
"""


def texts(labels):
    return np.array(list(labels), dtype=object)


LABELS = {
    "day": texts(np.arange("2023-01-01", "2023-05-01", dtype="datetime64[D]").astype(str).tolist()),
    "hour": np.arange(24),
    "weekday": texts(WEEKDAYS),
    "week": texts(f"{day} {hour:02}:00" for day in WEEKDAYS for hour in range(24)),
    "month": np.arange(1, 13),
    "miles": 1e6 + np.arange(60) / 2,
    "place": texts(f"{36 + 0.002 * i:.3f}, {24.8 + 0.002 * j:.3f}" for i in range(20) for j in range(0, 40, 1 + i % 3)),
    MARKUP: texts([MARKUP, MATHS, "W" * 300, "two\nlines\0", "東京都千代田区" * 4, "1.23456"]),
    "customer": np.arange(1000, 1500),
}


def planted(modes, rank=2, labels=LABELS, config=CONFIG, summary=None, **changes):
    """`modes` maps tensors to their modes."""
    rng = np.random.default_rng(0)
    names = dict.fromkeys(mode for own in modes.values() for mode in own)
    factors = {mode: rng.normal(0.5, 1, (len(labels[mode]), rank)) ** 3 for mode in names}
    content = Ktensors(
        factors={mode: LocalRows(rows / np.linalg.norm(rows, axis=0)) for mode, rows in factors.items()},
        labels={mode: Labels(labels[mode]) for mode in names},
        weights={name: np.arange(rank, 0.0, -1) ** (1 + n) for n, name in enumerate(modes)},
        modes=modes,
        losses=dict.fromkeys(modes, "gaussian"),
        history={"objective": 1e6 + 0.5 ** np.arange(30)},
        status="converged",
    )
    given = read_yaml(config, "") or {"tensors": {}}
    keys = {
        name: {"loss": loss, **given["tensors"].get(name, {})}
        for name, loss in changes.get("losses", content.losses).items()
    }
    facts = {"seconds": {"reading": 1234.5, "computing": 0.25}} if summary is None else summary
    settings = settings_from({"rank": rank, "tensors": keys}, modes)
    model = FittedModel(**vars(content), settings=settings, config=config, facts=facts, run=typed(Run, facts))
    return replace(model, **changes)


def streamed():
    """A stream in which 2023-02-05 alone is significant, though it kept a report of the day after too."""
    series = np.where(np.arange(120) % 7 == 3, np.nan, np.random.default_rng(1).uniform(1, 2, (6, 120)))
    cells = [{"tensor": "t", "labels": {MARKUP: label}, "value": 9.0, "expected": 0.1} for label in LABELS[MARKUP]][::2]
    anomalies = [{"slice": "2023-02-05", "anomaly": 7.5, "cells": cells}, {"slice": "2023-02-06", "anomaly": 2.5}]
    facts = {"mode": "day", "method": "online_gcp", "slices": 120, "warmup_slices": 14, "anomalies": anomalies}
    stream = dict(zip(("local_loss", "global_loss", "seconds", "observed", "expected", "ratio"), series, strict=True))
    stream |= {"anomaly": np.r_[np.zeros(35), 7.5, 2.5, np.zeros(83)], "sign": np.zeros(120, int)}
    changes = {"status": "streamed", "history": {}, "stream": stream, "time": TimeAxis("day", "1d")}
    return planted({"t": (MARKUP, "day")}, 1, summary={"stream": facts}, **changes)


def plot(content, components=None, modes=None, **attributes):
    return formats.plot(subject_of(content, components, modes, attributes))


def page_of(path, content, modes=None, title="m", configuration=False, **attributes):
    formats.write_report(path, subject_of(content, None, modes, attributes, configuration), title, None, None, [], True)
    return path.read_text()


def words(artist):
    return [text.get_text() for text in artist.texts]


def ticks(axis):
    return dict(zip([name.get_text() for name in axis.get_ticklabels()], axis.get_ticklocs(), strict=True))
