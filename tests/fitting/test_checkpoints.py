"""Stopping and going on."""

import contextlib
import os
import runpy
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from oracles import draw
from rigs import launch

import hpctensor as ht
from hpctensor.io.outputs import ShieldedFile

X = draw("binary", (13, 9, 11), np.random.default_rng(0), density=0.2)
STORED = Path(__file__).with_name("stored")
AT_ONCE = {"time_limit": "0s"}


def in_single_steps(fit):
    """Stops after every iteration, until the fit is done."""
    for stops in range(200):
        try:
            return fit(stops), stops
        except ht.Interrupted:
            continue
    raise AssertionError("resuming makes no progress")


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(
    "settings",
    [
        {"starts": 3, "nonnegative": True, "max_iterations": 3},
        {"method": "als"},
        {"method": "gauss_newton"},
        {"method": "lbfgs"},
        {"loss": "bernoulli", "method": "adam", "epoch_steps": 4},
        {"loss": "bernoulli_logit", "method": "sgd", "epoch_steps": 4, "nonzero_samples": 50, "zero_samples": 50},
        {"loss": "bernoulli_logit", "method": "lbfgs", "zeros": "sample", "zero_samples": 200},
    ],
    ids=["race", "als", "gauss_newton", "lbfgs", "adam", "sgd", "fixed sample"],
)
def test_every_solver_resumes_as_if_it_had_never_stopped(folder, fast_backend, settings):
    settings = {"starts": 1, "max_iterations": 5, "tolerance": 0, "ridge": 0, "backend": fast_backend} | settings
    model, stops = in_single_steps(lambda _: ht.fit(X, 3, output=folder / "m.h5", **AT_ONCE, **settings))
    unbroken = ht.fit(X, 3, **settings)
    assert stops >= 5 and model.status == unbroken.status and model.config == unbroken.config
    np.testing.assert_allclose(model.history["objective"], unbroken.history["objective"], rtol=1e-10)
    assert (np.diff(model.history["seconds"]) > 0).all()
    assert [path.name for path in folder.iterdir()] == ["m.h5"]


@pytest.mark.mpi
def test_resuming_on_changing_process_counts_back_ends_and_exchanges(comm, folder):
    from mpi4py import MPI

    settings = {"loss": "poisson", "prior": 0, "starts": 1, "max_iterations": 25, "tolerance": 0}

    def fit(stops):
        members = MPI.COMM_WORLD.Split(comm.index <= stops % comm.size)
        where = {"backend": ["cpu", "numpy"][stops // 2 % 2], "exchange": ["allreduce", "alltoallv"][stops // 3 % 2]}
        value = None
        if comm.index <= stops % comm.size:
            with contextlib.suppress(ht.Interrupted):
                value = ht.fit(X, 3, comm=members, output=folder / "m.h5", **AT_ONCE, **where, **settings).history
        if (value := comm.broadcast(value)) is None:
            raise ht.Interrupted
        return value

    history, stops = in_single_steps(fit)
    assert stops == 25
    np.testing.assert_allclose(history["objective"], ht.fit(X, 3, **settings).history["objective"], rtol=1e-8)


@pytest.fixture
def stopped(folder):
    """The settings of a fit that has left a checkpoint."""
    settings = {"output": folder / "m.h5", "starts": 1, "rank": 3}
    with pytest.raises(ht.Interrupted, match="Stopped by the time limit"):
        ht.fit(X, **settings, **AT_ONCE)
    return settings


@pytest.mark.usefixtures("in_any_job")
def test_other_settings_or_data_are_refused_by_name_and_only_restart_discards(stopped):
    changed, more = X.copy(), X.copy()
    changed[tuple(np.argwhere(X)[0])] = 1.001
    more[tuple(np.argwhere(X == 0)[0])] = 1
    for data, settings, message in [
        (X, {"rank": 4}, "rank was 3, and is now 4"),
        (X, {"loss": "poisson", "overwrite": True}, "loss was gaussian, and is now poisson"),
        (X, {"memory": 2}, "solver.memory was not set, and is now 2"),
        (changed, {}, "tensor x had other values"),
        (X[::-1], {}, "tensor x had other values"),
        (more, {}, r"tensor x had \d+ nonzeros"),
    ]:
        with pytest.raises(ht.InputError, match=f"m.h5.checkpoint .*{message}.*restart=True"):
            ht.fit(data, **stopped | settings)
    assert ht.fit(X, **stopped | {"rank": 4}, restart=True).rank == 4


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[: len(whole) // 2], lambda whole: whole.replace(b"settings", b"settinqs")]
)
def test_a_damaged_checkpoint_is_refused_and_costs_no_result(stopped, folder, damage):
    (folder / "m.h5").write_text("an earlier result")
    checkpoint = folder / "m.h5.checkpoint"
    checkpoint.write_bytes(damage(checkpoint.read_bytes()))
    with pytest.raises(ht.InputError, match=r"m\.h5\.checkpoint is damaged"):
        ht.fit(X, **stopped, overwrite=True)
    assert (folder / "m.h5").read_text() == "an earlier result" and checkpoint.exists()


def test_a_full_disk_costs_neither_the_last_checkpoint_nor_the_fit(stopped, folder, monkeypatch, capfd):
    before, stages = (folder / "m.h5.checkpoint").read_bytes(), []
    with monkeypatch.context() as patch:
        patch.setattr(ShieldedFile, "__init__", lambda self, *_, open=ShieldedFile.__init__: open(self, "/dev/full"))
        with pytest.raises(ht.InputError, match=r"m\.h5 cannot be written: No space left"):
            ht.fit(X, **stopped, checkpoint={"every": "0s"}, progress=stages.append)
    assert "The fit goes on" in capfd.readouterr().err and stages[-1].iteration > 5
    assert [path.read_bytes() for path in folder.iterdir()] == [before]
    assert ht.fit(X, **stopped).status == "converged"


# The last process sends itself the signal: in the third iteration, or for SIGKILL while it writes.
SIGNALLED = """
import os, sys, hpctensor.cli, hpctensor.cli.fitting as p, hpctensor.io.outputs as a
from mpi4py import MPI
number, last = int(sys.argv.pop()), MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1
def observe(now):
    if now.iteration == 3 and number == 9:
        a.ShieldedFile.check = lambda self: os.kill(os.getpid(), 9)
    elif now.iteration == 3 and last:
        os.kill(os.getpid(), number)
p.progress_display = lambda _: __import__("contextlib").nullcontext(observe)
hpctensor.cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT", "SIGKILL"])
def test_signals_keep_the_work_done(tmp_path, name):
    np.savetxt(tmp_path / "x.tns", np.column_stack([np.argwhere(X), X[X != 0]]), "%d")
    command = (
        "fit",
        "x.tns",
        "--rank=3",
        "--set=starts=1",
        "--set=checkpoint.every=" + ("0s" if name == "SIGKILL" else "1h"),
    )
    done = launch("-c", SIGNALLED, *command, int(signal.Signals[name]), processes=2, folder=tmp_path, seconds=60)
    assert done.returncode not in (0, 75) if name == "SIGKILL" else done.returncode == 75, done.stderr
    assert done.stderr.count("The same command goes on") == (name != "SIGKILL")

    stages = []
    model = ht.fit(tmp_path / "x.tns", 3, starts=1, output=tmp_path / "x.model.h5", progress=stages.append)
    # The signal comes after the third iteration's last reduction, so the other process hears of it in the fourth.
    assert next(now.iteration for now in stages if now.iteration) == (3 if name == "SIGKILL" else 5)
    assert model.status == "converged" and sorted(path.name for path in tmp_path.iterdir()) == ["x.model.h5", "x.tns"]


def test_ctrl_c_with_nowhere_to_save_returns_the_model_so_far():
    def press(now):
        if now.stage == "start 2" and now.iteration == 2:
            os.kill(os.getpid(), signal.SIGINT)

    model = ht.fit(X, 3, progress=press)
    assert model.status == "interrupted" and model.rank == 3 and model.summary["tensors"]["x"]["fit"] > 0.1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_the_end_of_a_slurm_job_is_the_default_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 2))
    with pytest.raises(ht.Interrupted, match="time limit"):
        ht.fit(X, 3, output=tmp_path / "m.h5", progress=lambda now: time.sleep(0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "answer", "stops", "says_it_cannot"),
    [
        ("1", "0:01", True, False),
        ("2", "1-00:00:01", False, False),
        ("3", "1:00:01", False, False),
        ("4", "UNLIMITED", False, False),
        ("5", "", False, True),
    ],
)
def test_an_older_slurm_is_asked_for_the_time_left(
    tmp_path, monkeypatch, program, capfd, job, answer, stops, says_it_cannot
):
    program("squeue", f'[[ "$*" == *"--jobs=70_{job} --format=%L" ]] && echo {answer}')
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    for name, value in {"SLURM_JOB_ID": "70", "SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": job}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ht.Interrupted, match="time limit") if stops else contextlib.nullcontext():
        ht.fit(X, 3, starts=1, output=tmp_path / "m.h5", progress=lambda now: time.sleep(now.iteration == 2))
    assert capfd.readouterr().err.count(f"cannot tell when Slurm job 70_{job} ends") == says_it_cannot


def test_a_checkpoint_in_format_1_resumes(tmp_path):
    """The file is from the middle of a race, and must never be made again."""
    shutil.copy(STORED / "race.checkpoint", tmp_path / "m.h5.checkpoint")
    x, stages = np.arange(60.0).reshape(3, 4, 5) % 7, []
    model = ht.fit(x, 2, starts=2, output=tmp_path / "m.h5", progress=stages.append)
    assert {now.stage for now in stages if now.iteration} == {"solving"} and model.summary["starts"] == 1
    assert model.summary["objective"] == pytest.approx(ht.fit(x, 2, starts=2).summary["objective"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(
    ("name", "loss", "reached", "penalties", "first_iteration"),
    [
        ("solving_under_a_prior", "poisson", 630.48, {"prior": {"mode0": 0.12, "mode1": 0.12, "mode2": 0.12}}, 3),
        ("solving_a_log_link", "poisson_log", 633.26, {}, 3),
        ("wide_start_of_a_table", "gaussian", 152.16, {}, 1),
        ("tuning", "gaussian", 41.68, None, 1),
    ],
)
def test_the_release_s_checkpoints_go_on_to_its_results(comm, folder, name, loss, reached, penalties, first_iteration):
    """The fit is stopped once more on the way, so that the migrated record is written and read too."""
    data, keys, _ = runpy.run_path(STORED / "problems.py")["STOPPED"][name]
    comm.broadcast(comm.is_root and shutil.copy(STORED / f"{name}.checkpoint", folder / "m.h5.checkpoint"))
    stages = []
    with pytest.raises(ht.Interrupted):
        ht.fit(data, 2, output=folder / "m.h5", progress=stages.append, **keys, **AT_ONCE)
    summary = ht.fit(data, 2, output=folder / "m.h5", **keys).summary
    assert stages[-1].iteration == first_iteration and summary["tensors"]["x"]["loss"] == loss
    assert summary["tensors"]["x"]["loss_value"] == pytest.approx(reached, rel=2e-3)
    assert summary["penalties"] == penalties or (penalties is None and summary["penalties"]["shrink"])
