"""A plan against the job that it describes."""

import json

import numpy as np
import pytest
from rigs import launch

import hpctensor as ht
from hpctensor.cluster.advice import Cluster, plan_job
from hpctensor.cluster.plan import Network, estimate_job
from hpctensor.config.request import load_config
from hpctensor.io.dataset import read_dataset
from hpctensor.parallel.communicator import Communicator


def clustered(shape, count, seed):
    """Distinct cells whose modes are correlated, as in real data."""
    rng = np.random.default_rng(seed)
    popularity = [[rng.lognormal(0, 1, rows) * (rng.random(rows) < 0.5) + 1e-3 for rows in shape] for _ in range(4)]
    cells = [np.column_stack([rng.choice(len(p), count // 4, p=p / p.sum()) for p in part]) for part in popularity]
    cells = np.unique(np.concatenate(cells), axis=0)
    return ht.Share(cells, np.ones(len(cells)), shape)


def estimate(config, processes):
    alone = Communicator()
    config = load_config(config, {"rank": 3}, alone)
    return estimate_job(config, read_dataset(config.tensors, alone), processes, Network(1e-6, 1e9), alone)


@pytest.mark.mpi
@pytest.mark.parametrize(("loss", "constraints"), [("gaussian", {}), ("huber", {}), ("gaussian", {"b": {"smooth": 1}})])
def test_a_plan_gives_the_grid_and_the_bytes_of_a_real_run(comm, loss, constraints):
    def config(with_data):
        return {
            "tensors": {
                "x": {"data": clustered((9, 900, 700), 800, 0) if with_data else None, "modes": ["a", "b", "c"]},
                "y": {"data": clustered((900, 40), 300, 1) if with_data else None, "modes": ["b", "d"], "loss": loss},
            },
            "constraints": constraints,
        }

    plan, real = estimate(config(True), comm.size), ht.fit(config(comm.is_root), 3, starts=1, max_iterations=2).summary
    assert plan["bytes_per_gradient"] == real["bytes_per_gradient"] > 0
    assert plan["exchange"] == real["exchange"]
    for name, tensor in plan["tensors"].items():
        assert tensor == {
            "grid": real["tensors"][name]["grid"],
            "imbalance": pytest.approx(real["tensors"][name]["imbalance"]),
        }


@pytest.mark.mpi
@pytest.mark.parametrize(("method", "expected"), [("lbfgs", 4), ("gauss_newton", 4)])
def test_collective_calls_do_not_grow_with_the_tensors(comm, method, expected):
    def calls(count, ridge):
        data = [clustered((20, 30, 30), 2000, t) if comm.is_root else None for t in range(count)]
        tensors = {f"x{t}": {"data": x, "modes": ["time", f"a{t}", f"b{t}"]} for t, x in enumerate(data)}
        counts = []
        ht.fit(
            {"tensors": tensors},
            2,
            ridge=ridge,
            method=method,
            starts=1,
            max_iterations=9,
            tolerance=0,
            progress=lambda _: counts.append(len(made)),
        )
        return np.median(np.diff(counts[-8:]))

    made, book = [], Communicator._book
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Communicator, "_book", lambda self, start: made.append(1) or book(self, start))
        assert calls(1, 0) == calls(7, 0) == expected
        assert calls(1, 0.1) == calls(7, "auto") <= expected + (not comm._rounds_alike)


@pytest.mark.slow
def test_blocks_of_correlated_short_modes_are_evened_out():
    plan = estimate({"tensors": {"x": {"data": clustered((120, 120, 24, 150), 600_000, 2)}}}, 256)
    assert plan["tensors"]["x"]["imbalance"] < 1.12


def test_memory_follows_the_rows_of_a_process_unless_one_has_to_own_a_factor():
    def planned(processes, **keys):
        rows = np.arange(0, 200_000, 5)
        share = ht.Share(np.column_stack([rows, rows % 7]), np.ones(len(rows)), (200_000, 7))
        return estimate({"tensors": {"x": {"data": share, "modes": ["a", "b"]}}, **keys}, processes)

    few, many, smooth = planned(2), planned(64), planned(64, constraints={"a": {"smooth": 1}})
    assert many["memory"]["own_rows"] == pytest.approx(few["memory"]["own_rows"] / 32, rel=0.05)
    assert smooth["undivided"] == {"a": 200_000} and smooth["rows"]["owned"] >= 200_000
    assert smooth["memory"]["own_rows"] > 2 * few["memory"]["own_rows"]


@pytest.mark.slow
def test_the_advice_is_threads_where_rows_would_fill_the_network():
    def advice(shape, nodes, processes=None, node_bandwidth=1e9):
        config = load_config(clustered(shape, 100_000, 0), {"rank": 64}, alone := Communicator())
        cluster = Cluster(12, 1e-6, node_bandwidth)
        return plan_job(config, read_dataset(config.tensors, alone), cluster, nodes, processes, alone)

    slow = advice((3000, 3000, 3000), 4)
    assert [(each["processes_per_node"], each["threads"]) for each in slow["layouts"]] == [
        (12, 1),
        (6, 2),
        (3, 4),
        (1, 12),
    ]
    assert slow["threads"] == 12 and slow["processes"] == 4 and slow["network"]["bandwidth"] == 1e9
    assert advice((3000, 30, 30), 4, node_bandwidth=1e12)["threads"] == 1
    assert advice((30, 30, 30), None, 48)["network"]["bandwidth"] == 1e9 / 12
    with pytest.raises(ht.InputError, match="evenly"):
        advice((30, 30, 30), 4, 6)


@pytest.mark.slow
def test_the_command(tmp_path):
    np.savetxt(tmp_path / "x.tns", [(i, j, 1) for i in range(1, 41) for j in range(1, 11)], "%d")
    command = "-m", "hpctensor", "plan", "x.tns", "--rank=5", "--processes=4"
    assert "--nodes=2 --ntasks-per-node=2 --cpus-per-task=64" in launch(*command, "--nodes=2", folder=tmp_path).stdout
    plan = json.loads(launch(*command, "--json", processes=2, folder=tmp_path).stdout)
    # Each of the 50 rows goes to three other processes and comes back.
    assert plan["bytes_per_gradient"] == 50 * 3 * 2 * 5 * 8 and plan["tensors"]["x"]["imbalance"] == 1
