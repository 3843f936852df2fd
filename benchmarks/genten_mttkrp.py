"""Runs a few iterations of GenTen's CP-OPT with its timers on. gradient.py starts it, and reads them."""

import os
import sys

import numpy as np
import pygenten

folder, name, rank, method = sys.argv[1:]
arrays = np.load(f"{folder}/{name}.truth.npz")
coords, values = arrays["coords"], arrays["values"]
order = np.lexsort(coords.T[::-1])  # GenTen is several times faster on sorted input.
tensor = pygenten.Sptensor(tuple(arrays["shape"].tolist()), coords[order], values[order])
pygenten.cp_opt(
    tensor, rank=int(rank), maxiters=3, timings=True, mttkrp_all_method=getattr(pygenten, f"MttkrpAll{method}")
)
os._exit(0)  # pygenten can crash while Python shuts down.
