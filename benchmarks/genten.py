"""Runs one of GenTen's solvers with its timers on, and prints its history. The other benchmarks start it."""

import json
import os
import sys

import numpy as np
import pygenten

path, solver, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
np.ascontiguousnarray = np.ascontiguousarray  # pygenten 0.1.5 calls it by this name.
arrays = np.load(path)
if "dense" in arrays:
    tensor = pygenten.Tensor(np.asfortranarray(arrays["dense"]))
else:
    coords, values = arrays["coords"], arrays["values"]
    order = np.lexsort(coords.T[::-1])  # GenTen is several times faster on sorted input.
    tensor = pygenten.Sptensor(tuple(arrays["shape"].tolist()), coords[order], values[order])
methods = {key: getattr(pygenten, name) for key, name in options.items() if key.endswith("_method")}
*_, history = getattr(pygenten, solver)(tensor, timings=True, **options | methods)
print("\nhistory", json.dumps([(history[n].cum_time, history[n].fit) for n in range(history.size())]), flush=True)
os._exit(0)  # pygenten can crash while Python shuts down.
