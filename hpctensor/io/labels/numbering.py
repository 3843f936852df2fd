"""Gives rows to the labels that the processes of a job have read, without any process holding them all."""

import numpy as np
import polars as pl

from hpctensor.io.labels.order import NUMBER, natural_keys
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.delivery import Delivery
from hpctensor.parallel.labels import from_parts
from hpctensor.parallel.spread_array import SpreadArray

_KEYS_AT_ONCE = 2**13
_SAMPLES = 2**13
_FEWEST_SAMPLES_A_PROCESS = 64


def number_labels(own: pl.Series, comm: Communicator) -> tuple[Labels, np.ndarray]:
    """The distinct labels of all processes in natural order, spread if they are many; and the row of each of `own`.

    `own` is text or numbers, alike on all processes. Collective.
    """
    if comm.size == 1:
        labels, rows = _sort(_with_keys(own, comm))
        return Labels(labels.to_numpy()), rows
    # Copies of a label meet first, so that its key is made once, and so that each process has a random sample.
    by_hash = Delivery((own.hash() % comm.size).cast(pl.UInt32).to_numpy(), comm)
    distinct, places = factorize(pl.concat(by_hash.send(own), rechunk=True))
    keyed = _with_keys(distinct, comm)
    by_key = Delivery(_buckets(keyed["key"], comm), comm)
    keyed = pl.concat(by_key.send(keyed), rechunk=True)
    labels, rows = _sort(keyed)
    spread = SpreadArray.of_parts(labels.to_numpy(), comm)
    return from_parts(spread), by_hash.answer(by_key.answer(rows + int(spread.starts[comm.index]))[places])


def factorize(cells: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The distinct cells, and each cell's place among them."""
    frame = cells.to_frame("cell").with_row_index()
    firsts = frame.select(pl.col("index").first().over("cell")).to_series().to_numpy()
    rows, places = np.flatnonzero(firsts == frame["index"].to_numpy()), np.empty(len(cells), np.uint32)
    places[rows] = np.arange(len(rows))
    return cells.gather(rows), places[firsts]


def _with_keys(labels: pl.Series, comm: Communicator) -> pl.DataFrame:
    if labels.dtype != pl.String:
        return labels.to_frame("key")
    # The first label nearly always settles it.
    are_numbers = all(part.str.contains(f"^{NUMBER}$").all() for part in (labels.head(1), labels))
    are_numbers = not comm.max([int(not are_numbers)])[0]
    parts = (labels[at : at + _KEYS_AT_ONCE].to_list() for at in range(0, len(labels) or 1, _KEYS_AT_ONCE))
    keys = pl.concat([pl.Series(natural_keys(part, are_numbers), dtype=pl.String) for part in parts])
    return pl.DataFrame({"key": keys, "label": labels})


def _buckets(keys: pl.Series, comm: Communicator) -> np.ndarray:
    """The process of each key in a sample sort."""
    count = max(_SAMPLES // comm.size, _FEWEST_SAMPLES_A_PROCESS)
    sample = pl.concat([keys[:0], *comm.gather(keys.sample(min(count, len(keys)), seed=0))]).sort()
    splitters = comm.broadcast(sample[np.arange(1, comm.size) * len(sample) // comm.size] if len(sample) else sample)
    return splitters.search_sorted(keys).to_numpy()


def _sort(keyed: pl.DataFrame) -> tuple[pl.Series, np.ndarray]:
    """The distinct labels, which are in the last column, in order; and each one's place among them."""
    order = keyed.select(pl.arg_sort_by(keyed.columns)).to_series()
    labels = keyed.to_series(-1).gather(order)
    is_new = labels.ne_missing(labels.shift())
    places = np.empty(len(labels), np.uint32)
    places[order.to_numpy()] = np.cumsum(is_new.to_numpy(), dtype=np.uint32) - 1
    return labels.filter(is_new), places
