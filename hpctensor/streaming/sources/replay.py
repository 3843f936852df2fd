"""Plays tensors that exist already, slice by slice."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from hpctensor.backends.hashing import cell_keys, derive_key, scramble
from hpctensor.cp.ktensor import Ktensors
from hpctensor.io.dataset import read_dataset
from hpctensor.io.fingerprint import Fingerprint, fingerprint_of_entries
from hpctensor.io.reading import TEXT_BYTES, check_length
from hpctensor.streaming.checkpoint import ReplayRecord
from hpctensor.streaming.slices import Slice, no_entries
from hpctensor.streaming.sources.slicing import (
    SlicedTensor,
    Timeline,
    bins_of,
    schema_of,
    slice_tensor,
    without_empty_bins,
    without_strays,
)
from hpctensor.streaming.tracker import Tracker, refuse_weights
from hpctensor.tensor import Entries


class Replay:
    """Reads whole tensors and gives their slices in order. Every process makes each call."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        config = tracker.config
        streamed = tracker.settings.mode
        sources = {name: without_empty_bins(source, streamed) for name, source in config.tensors.items()}
        dataset = read_dataset(sources, tracker.comm, tracker.backend.threads)
        for tensor in dataset.tensors:
            refuse_weights(tensor.name, tensor.is_weighted)
        tracker.standardized_ahead = dataset.standardizations
        tracker.schemas = {tensor.name: schema_of(tensor, dataset, tracker) for tensor in dataset.tensors}
        self._sliced = {tensor.name: slice_tensor(tensor, dataset, tracker) for tensor in dataset.tensors}
        self.left_out = {tensor.name: dict(tensor.left_out) for tensor in dataset.tensors}
        self.unmatched = {tensor.name: tensor.unmatched for tensor in dataset.tensors}
        labels = dataset.labels[streamed].gather()
        self._slices: list[tuple[Any, float, int | None]] = list(
            zip(labels.tolist(), range(len(labels)), range(len(labels)), strict=True)
        )
        """Each one's label, its position, and its row as read."""
        spans = {tensor.name: tensor.spans[tensor.modes.index(streamed)] for tensor in dataset.tensors}
        self._ends = {
            tensor.name: (spans[tensor.name][-1], tensor.uncovered[streamed][1])
            for tensor in dataset.tensors
            if streamed in tensor.uncovered
        }
        """For each table of times, its last row as read, and the share of that bin which it does not reach."""
        self._spans: dict[str, tuple[float, float]] = {name: (span[0], span[-1]) for name, span in spans.items()}
        timelines = {
            name: Timeline(bins, source.timezone, f"tensors.{name}.modes.{streamed}")
            for name, source in config.tensors.items()
            if (bins := bins_of(source, streamed)) and bins.empty_bins != "drop"
        }
        if timelines:
            self._lay_out(timelines, labels)

    def __len__(self) -> int:
        return len(self._slices)

    def slices(self, first: int = 0) -> Iterator[Slice]:
        """Yields the slices from number `first` on."""
        lengths = self._tracker.book.lengths
        for label, position, row in self._slices[first:]:
            entries = {
                name: self._sliced[name].cells.get(-1 if row is None else row)
                or no_entries(len(self._tracker.schemas[name].modes) - 1)
                for name, (start, last) in self._spans.items()
                if start <= position <= last
            }
            uncovered = {name: share for name, (last_row, share) in self._ends.items() if row == last_row}
            yield Slice(label, entries, lengths, uncovered)

    def fingerprint(self) -> ReplayRecord:
        """Returns checksums that change with any cell's value or place, and not with the number of processes."""
        sums = {name: self._tracker.comm.sum([_checksum(own)]).item() for name, own in self._sliced.items()}
        return ReplayRecord(len(self), self._slices[0][0], sums)

    def fingerprints_for(self, model: Ktensors) -> dict[str, Fingerprint]:
        """Returns the fingerprint of the cells that the stream has taken of each tensor, by its result's rows."""
        book = self._tracker.book
        streamed = self._tracker.settings.mode
        rows = {
            mode: own.find(book.labels[mode].gather(), by="text")
            for mode, own in model.labels.items()
            if mode != streamed
        }

        def cells_of(name: str) -> Iterator[Entries]:
            modes = model.modes[name]
            for number, piece in enumerate(islice(self.slices(), len(model.labels[streamed]))):
                if entries := piece.entries.get(name):
                    indices = iter(entries.coords)
                    coords = (
                        np.full(len(entries), number) if mode == streamed else rows[mode][next(indices)]
                        for mode in modes
                    )
                    yield Entries(tuple(coords), entries.values)

        schemas = self._tracker.schemas.items()
        return {name: fingerprint_of_entries(cells_of(name), own.absent, self._tracker.comm) for name, own in schemas}

    def _lay_out(self, timelines: dict[str, Timeline], labels: np.ndarray) -> None:
        """Leaves stray times out, and puts the empty bins back."""
        timeline = next(iter(timelines.values()))
        positions = timeline.positions(labels)
        for name, own in self._sliced.items():
            filled = np.flatnonzero(own.rows)
            if name not in timelines:
                self._spans[name] = tuple(positions[list(map(int, self._spans[name]))])
                continue
            kept = filled
            if labels.dtype == object:
                kept = filled[without_strays(positions[filled], own.rows[filled], timeline.step(positions))]
            start = timelines[name].start
            until = timelines[name].until
            start, last = self._spans[name] = (
                positions[kept[0]] if start is None else start,
                positions[kept[-1]] if until is None else np.nextafter(until, -np.inf),
            )
            if strays := int(own.rows[(positions < start) | (positions > last)].sum()):
                self.left_out[name]["at stray times"] = strays
        position = min(span[0] for span in self._spans.values())
        last = max(span[1] for span in self._spans.values())
        with self._tracker.comm.agreement():
            cause = f"Mode {self._tracker.settings.mode}"
            advice = "Narrow it with `from` and `until`."
            check_length((last - position) / timeline.step(positions), TEXT_BYTES, cause, advice, self._tracker.comm)
        rows = {at: row for row, at in enumerate(positions.tolist())}
        self._slices = []
        while position <= last:
            self._slices.append((timeline.label(position), position, rows.get(position)))
            position = timeline.following(position)


def _checksum(own: SlicedTensor) -> int:
    total = 0
    for row, entries in own.cells.items():
        keys = scramble(cell_keys(entries.coords), entries.values.astype(np.float32).view(np.uint32).astype(np.uint64))
        total += int((scramble(keys, np.array([derive_key(row)], np.uint64)) >> np.uint64(44)).sum())
    return total
