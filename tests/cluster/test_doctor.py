"""The diagnosis of real jobs, and of clusters that are described to it."""

import json
import os
from dataclasses import replace

import pytest
from rigs import launch

from hpctensor.cluster.diagnosis import diagnose
from hpctensor.cluster.survey import Launcher, Process

LIBRARY = {"vendor": "MPICH", "version": "4.2.0", "path": "/opt/mpich/lib/libmpi.so", "world_size": 2}
SRUN = Launcher("srun", 2, None, None, None)
SOUND = Process(
    host="a",
    version="1",
    mpi=LIBRARY,
    mpi_wheel=None,
    cores=[0, 1, 2, 3],
    threads=2,
    node_cores=4,
    core_quota=None,
    has_cupy=False,
    has_gpu_driver=False,
    gpu_obstacle="CuPy is not installed.",
    gpus={},
    gpu=None,
)
ON_GPU = {"has_cupy": True, "has_gpu_driver": True, "gpu_obstacle": None, "gpus": {"p": "H100"}, "gpu": "p"}


def names(facts):
    return {problem["name"] for problem in facts["problems"]}


def doctor(*options, **settings):
    done = launch("-m", "hpctensor", "doctor", *options, seconds=60, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("both", "second", "expected"),
    [
        ({}, {}, set()),
        ({"cores": [0, 1]}, {"cores": [2, 3]}, set()),
        ({"cores": [0], "threads": 1}, {}, {"oversubscribed"}),
        ({"cores": [0], "threads": 1}, {"cores": [1]}, {"idle_cores"}),
        ({"core_quota": 2.0}, {}, {"throttled"}),
        ({"cores": [0], "threads": 1}, {"cores": [1, 2, 3], "threads": 3}, {"uneven_threads"}),
        ({}, {"version": "2"}, {"mixed_versions"}),
        ({"has_gpu_driver": True}, {}, {"no_cupy"}),
        ({"has_cupy": True}, {}, {"no_gpu"}),
        (ON_GPU, {}, {"shared_gpus"}),
        (ON_GPU, {"gpus": {"q": "H100"}, "gpu": "q"}, set()),
        (ON_GPU | {"gpus": dict.fromkeys("pqr", "H100")}, {"gpu": "q"}, {"idle_gpus"}),
    ],
)
def test_each_fault_of_a_node_is_found_alone(both, second, expected):
    assert names(diagnose(SRUN, [replace(SOUND, **both), replace(SOUND, **both | second)])) == expected


def test_a_wheel_is_a_fault_only_beside_another_mpi():
    processes = [replace(SOUND, mpi_wheel="mpich")] * 2
    assert names(diagnose(SRUN, processes)) == set()
    assert names(diagnose(replace(SRUN, other_mpi="the module cray-mpich"), processes)) == {"shadowed_mpi"}


def test_an_mpiexec_of_another_library_is_noticed_before_it_is_used():
    unlaunched = Launcher(None, 1, "/usr/bin/mpiexec", "Open MPI", None)
    assert names(diagnose(unlaunched, [replace(SOUND, threads=4)])) == {"foreign_mpiexec"}


def test_a_fault_of_many_nodes_is_told_once():
    [problem] = diagnose(SRUN, [SOUND, replace(SOUND, host="b")])["problems"]
    assert (problem["name"], problem["nodes"]) == ("idle_cores", ["a", "b"])


@pytest.mark.slow
def test_a_real_job_is_described():
    variables = {"OMP_NUM_THREADS": "1"}
    facts = json.loads(doctor("--json", processes=2, environment=variables))
    [node] = facts["nodes"].values()
    assert facts["launcher"]["processes"] == node["mpi"]["world_size"] == 2
    assert [process["threads"] for process in node["processes"]] == [1, 1]
    assert all(set(process["cores"]) <= os.sched_getaffinity(0) for process in node["processes"])
    assert "wrong_launcher" not in names(facts)


def test_a_wrong_launcher_is_reported_not_refused():
    text = doctor(environment={"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"})
    assert "started 2 processes, but they did not form one job" in text


def test_no_library_is_reported():
    assert "no_mpi" in names(json.loads(doctor("--json", environment={"MPI4PY_LIBMPI": "/no/such/libmpi.so"})))


def test_a_library_that_ends_its_process_is_reported(tmp_path):
    (tmp_path / "mpi4py.py").write_text("import os\nos.write(2, b'unsupported PMI version')\nos._exit(16)")
    assert "MPI does not start: unsupported PMI version" in doctor(environment={"PYTHONPATH": str(tmp_path)})
