"""One whole stream: replays tensors or follows files, saves its state as it goes, and gives the model."""

import signal
import time
from collections import Counter

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.config import Config
from hpctensor.fitting.checkpoints import open_checkpoint
from hpctensor.fitting.destinations import claim_destinations, discard_checkpoint
from hpctensor.fitting.driver import Progress
from hpctensor.fitting.interruptions import StopRequests
from hpctensor.fitting.resources import choose_backend
from hpctensor.fitting.supervision import Supervision
from hpctensor.io.models import write_model
from hpctensor.ktensor import Ktensors
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.cores import threads_per_process
from hpctensor.streaming.following import Follower
from hpctensor.streaming.keeper import Keeper
from hpctensor.streaming.ledger import normalised
from hpctensor.streaming.listener import Listener
from hpctensor.streaming.replay import Replay
from hpctensor.streaming.result import stream_result
from hpctensor.streaming.state import load_state
from hpctensor.streaming.tracker import Tracker
from hpctensor.streaming.warmup import warmup_config


def run_stream(
    config: Config,
    idle: float | None,
    overwrite: bool,
    restart: bool,
    stops: StopRequests,
    comm: Communicator,
    listener: Listener,
) -> Ktensors:
    """With `idle`, follows files until none has come for so many seconds. Collective."""
    tracker = Tracker(config, choose_backend(config, threads_per_process(comm), comm), stops, comm, listener.progress)
    record = None if restart else open_checkpoint(config, comm, streaming=True)
    is_replay = idle is None and not (record and "inbox" in record["stream"])
    claim_destinations(config, overwrite or record is not None, restart, comm, reads_every_match=is_replay)
    if record is None:
        if restart:
            discard_checkpoint(warmup_config(config), comm)
        tracker.open_saved()
        state = {}
    else:
        assert config.checkpoint_path is not None
        listener.progress(Progress(f"resuming from {config.checkpoint_path}"))
        state = load_state(config.checkpoint_path, record, comm)
        tracker.thaw(state["tracker"])
    keeper = Keeper(tracker, state, Supervision(config, stops, comm))
    with threadpool_limits(1, "blas"), stops.listening(signal.SIGINT):
        if is_replay:
            model = _replay(tracker, keeper, listener)
        else:
            model = Follower(tracker, keeper, listener).follow(idle or 0.0)
    if config.output:
        write_model(config.output, model, comm, overwrite=True)
    if is_replay:
        discard_checkpoint(config, comm)
    return model


def _replay(tracker: Tracker, keeper: Keeper, listener: Listener) -> Ktensors:
    began = time.perf_counter()
    listener.progress(Progress("reading"))
    replay = Replay(tracker)
    keeper.agree_on("data", replay.fingerprint())
    for piece in replay.slices():
        tracker.screen(piece)
    seconds_reading = time.perf_counter() - began
    for piece in replay.slices(len(tracker.ledger) + len(tracker.waiting)):
        listener.report_all(tracker.update(piece))
        if keeper.check():
            break
    listener.report_all(tracker.warm_up())
    per_slice, totals = np.full(len(tracker.ledger), np.nan), Counter(dict.fromkeys(tracker.outlines, 0.0))
    for number, piece in zip(range(len(per_slice)), replay.slices(), strict=False):
        terms, losses = tracker.losses(piece, number)
        per_slice[number] = np.nan if (loss := normalised(terms, losses)) is None else loss
        totals.update(dict(zip(piece.entries, losses.tolist(), strict=True)))
    return stream_result(tracker, replay.left_out, {}, (per_slice, dict(totals)), seconds_reading)
