"""Runs SPLATT, ALTO and GenTen. A trace is the seconds of solving, and the fit, after each iteration."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

THREADS = len(os.sched_getaffinity(0))
SPLATT_SETTINGS = [], ["--csf=all"], ["--tile"], ["--csf=all", "--tile"]


def add_arguments(parser):
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--splatt", type=Path, required=True, help="the splatt program")
    parser.add_argument("--alto", type=Path, required=True, help="ALTO's cpd64 program")


def output_of(*command):
    threads = {"OMP_NUM_THREADS": str(THREADS), "OMP_PROC_BIND": "spread", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(list(map(str, command)), env=os.environ | threads, text=True, timeout=900)


def splatt(program, path, rank, iterations, *options, tolerance=0):
    keys = "-r", rank, "-i", iterations, "--tol", tolerance, "-t", THREADS
    return output_of(program, "cpd", path, *keys, "--nowrite", "-v", *options)


def alto(program, path, rank, iterations, *options, tolerance=1e-12):
    return output_of(program, "-l", "ALS", "-i", path, "--rank", rank, "-m", iterations, "-e", tolerance, *options)


def genten(path, solver, **options):
    arrays = path.with_suffix(".truth.npz")
    return output_of(sys.executable, Path(__file__).with_name("genten.py"), arrays, solver, json.dumps(options))


def splatt_trace(output):
    """Its iterations' times are rounded to a millisecond, so its total is shared among them."""
    fits = list(map(float, re.findall(r"its = .* fit = ([\d.-]+)", output)))
    seconds = float(re.search(r"CPD\s+([\d.]+)s", output)[1])
    return np.column_stack([np.linspace(0, seconds, len(fits) + 1)[1:], fits])


def alto_trace(output):
    fits, seconds = np.array(re.findall(r"it: \d+\s+fit: (\S+).*MTTKRP\): ([\d.]+) s", output), float).T
    return np.column_stack([np.cumsum(seconds), fits])


def genten_trace(output):
    return np.array(json.loads(re.search(r"^history (.*)", output, re.MULTILINE)[1]))
