"""The commands, run as users run them."""

import contextlib
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from rigs import launch

import hpctensor as ht

GOOD = "".join(f"{i} {j} {k} {i * j + k}\n" for i in range(1, 6) for j in range(1, 5) for k in range(1, 4))
COUPLED = "rank: 2\ntensors:\n  a: {path: x.tns, shape: [5, 4, 3]}\n  b: {path: x.tns, shape: [6, 4, 3]}\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "x.tns").write_text(GOOD)
    return lambda line, **options: launch("-m", "hpctensor", *line.split(), folder=tmp_path, **options)


@pytest.mark.slow
def test_convert_info_and_fit(run, tmp_path):
    assert run("convert x.tns y.h5", processes=2).returncode == 0
    assert json.loads(run("info y.h5 --json").stdout)["tensors"]["x"]["nonzeros"] == 60
    done = run("fit y.h5 --rank 2 --seed 1 --set solver.tolerance=1e-9 --json", processes=2)
    summary = json.loads(done.stdout)
    assert summary["tensors"]["x"]["fit"] > 0.9999 and summary["solver"]["tolerance"] == 1e-9
    assert done.stderr.count("reading") == 1
    assert "fit 1.0000" in run("info y.model.h5").stdout

    elsewhere = tmp_path / "elsewhere" / "again.yaml"
    elsewhere.parent.mkdir()
    elsewhere.write_text(ht.load(tmp_path / "y.model.h5").config)
    assert json.loads(run("fit elsewhere/again.yaml --json", processes=2).stdout)["objective"] == summary["objective"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({"x.tns": GOOD + "1 1 one 2\n"}, "x.tns --rank 2", "x.tns, line 61"),
        ({"x.tns": GOOD + "1 1 1 inf\n"}, "x.tns --rank 2", "x.tns, line 61"),
        ({"x.tns": "# nothing\n"}, "x.tns --rank 2", "x.tns"),
        ({"r.yaml": COUPLED}, "r.yaml", "mode0"),
        ({"r.yaml": COUPLED + "rnak: 3\n"}, "r.yaml", "r.yaml: rnak: there is no such key"),
        ({"r.yaml": COUPLED + "rank: 3\n"}, "r.yaml", "r.yaml, line 5"),
        ({}, "x.tns --rank 2 --output no/m.h5", "no/m.h5 cannot be written"),
        ({"x.model.h5": "precious"}, "x.tns --rank 2", "--overwrite"),
        ({}, "x.tns --rank 2 --output x.tns --overwrite", "x.tns is an input"),
        ({}, "x.tns --rank 1000000000", "rank: Input should be less than or equal to 1024"),
        ({}, "x.tns", "--rank"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_on_every_process(tmp_path, files, arguments, message):
    files = {"x.tns": GOOD} | files
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    report = "import hpctensor.cli as c\ntry: c.main()\nexcept SystemExit as e: print(f'status {e.code}'); raise"
    done = launch("-c", report, "fit", *arguments.split(), processes=2, folder=tmp_path, seconds=60)
    assert done.returncode == 2 and done.stdout.count("status 2") == 2
    assert done.stderr.count("hpctensor: ") == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.slow
def test_a_rank_too_high_for_a_memory_limit_is_refused(tmp_path):
    (tmp_path / "x.tns").write_text("".join(f"{n} {n} 1\n" for n in range(1, 100_000)))
    script = "import resource as r, hpctensor.cli as c; r.setrlimit(r.RLIMIT_DATA, (2 * 10**9,) * 2); c.main()"
    done = launch("-c", script, "fit", "x.tns", "--rank=80", folder=tmp_path)
    assert done.returncode == 2 and "rank: 80 needs about 2.6 GB" in done.stderr


@pytest.mark.slow
def test_any_letter_case_and_any_locale(run, tmp_path):
    config = "rank: 1\nbackend: NumPy\ntensors: {x: {path: x.tns, loss: Poisson, modes: [día, b, c]}}"
    (tmp_path / "r.yaml").write_bytes(config.encode())
    done = run("fit r.yaml", environment={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "poisson loss per event" in done.stdout


@pytest.mark.slow
def test_a_launcher_from_another_mpi_is_refused(run):
    first, second = (
        run(
            "fit x.tns --rank 2",
            environment={"OMPI_COMM_WORLD_SIZE": "2", "SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_RANK": index},
        )
        for index in "01"
    )
    assert (first.returncode, second.returncode, second.stderr) == (2, 2, "")
    assert "each is alone in its job" in first.stderr


@pytest.mark.slow
def test_one_process_needs_no_mpi_library(run):
    assert run("fit x.tns --rank 2", environment={"MPI4PY_LIBMPI": "/no/such/libmpi.so"}).returncode == 0


@pytest.mark.slow
def test_a_crash_on_one_process_ends_them_all(tmp_path):
    script = (
        "import numpy, hpctensor; from mpi4py import MPI\n"
        "hpctensor.fit(numpy.eye(9), 2, progress=lambda now: now.iteration and 1 / MPI.COMM_WORLD.rank)"
    )
    done = launch("-c", script, processes=3, folder=tmp_path, seconds=60)
    assert done.returncode not in (0, 2) and "ZeroDivisionError" in done.stderr


@pytest.mark.slow
def test_a_crash_while_saving_ends_them_all(tmp_path):
    script = (
        "import h5py, numpy, hpctensor\n"
        "model = hpctensor.fit(numpy.eye(9), 2, backend='numpy', starts=1)\n"
        "h5py.File = lambda *_, **__: 1 / 0\n"
        "model.save('m.h5')"
    )
    done = launch("-c", script, processes=2, folder=tmp_path, seconds=30)
    assert "Process 0 failed" in done.stderr and "ZeroDivisionError" in done.stderr
    assert done.returncode not in (0, 2) and not (tmp_path / "m.h5").exists()


def test_a_gpu_that_is_asked_for_is_never_replaced_in_silence(run):
    done = run("fit x.tns --rank 2 --backend gpu", environment={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 2 and "hpctensor[cuda13]" in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(run, tmp_path):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "hpctensor", "fit", "x.tns", "--rank", "2"]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    assert b"\x1b[" in shown and b"objective" in shown


@pytest.mark.slow
def test_the_flights_example(run, tmp_path):
    summary = json.loads(run("example flights --json", processes=2).stdout)
    assert [tensor["sum"] for tensor in summary["tensors"].values()] == [336_776] * 2
    networks = {(part["top"]["carrier"][0], part["top"]["origin"][0]) for part in summary["components"]}
    assert {
        ("UA United Air Lines Inc.", "EWR Newark Liberty Intl"),
        ("B6 JetBlue Airways", "JFK John F Kennedy Intl"),
    } <= networks
    assert (tmp_path / "flights.yaml").is_file() and (tmp_path / "flights.model.h5").is_file()


@pytest.mark.slow
def test_the_published_settings_of_gudibanda_et_al_run(run, shared):
    config = Path(__file__).parents[2] / "configs" / "gudibanda.yaml"
    summary = json.loads(run(f"fit {config} --json --set path={shared}/data/taxi/green_tripdata_2023-01.csv.gz").stdout)
    assert summary["solver"] == {"method": "lbfgs", "max_iterations": 500, "tolerance": 1e-4, "memory": 3}
    assert summary["status"] == "converged" and all(tensor["fit"] > 0.15 for tensor in summary["tensors"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "fit r.yaml --output x.tns",
        "fit r.yaml --set checkpoint.path=x.tns --restart",
        "stream r.yaml --mode mode2 --output x.tns",
        "generate x.tns --like r.yaml",
        "convert r.yaml x.tns",
    ],
)
def test_a_file_that_a_pattern_names_is_never_replaced(run, tmp_path, line):
    (tmp_path / "r.yaml").write_text("rank: 1\nbackend: numpy\ntensors: {x: {path: '*.tns'}}")
    done = run(f"{line} --overwrite")
    assert done.returncode == 2 and "x.tns is an input" in done.stderr
    assert (tmp_path / "x.tns").read_text() == GOOD


def test_the_version_is_that_of_the_installed_package():
    assert launch("-m", "hpctensor", "--version").stdout == f"hpctensor {version('hpctensor')}\n"
