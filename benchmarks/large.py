"""Time per nonzero and peak memory as a tensor of 87 x 10,000 x 9,998 grows to a billion nonzeros.

    python benchmarks/large.py FOLDER [--nonzeros 1e7 1e8 1e9] [--processes 2]

The tensors are generated in FOLDER if they are not there. The largest takes 10 GB of disk.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def watch(command):
    """The command's output, its seconds, and the peak of all its processes' resident memory together."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        job = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.DEVNULL)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(child.memory_info().rss for child in job.children(recursive=True)))
            time.sleep(0.05)
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, command)
        output.seek(0)
        return output.read(), time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nonzeros", type=float, nargs="+", default=[1e7, 1e8, 1e9])
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    program = "timeout", "1800", "mpiexec", "-n", str(args.processes), sys.executable, "-m", "hpctensor"
    print("| nonzeros | whole command | per nonzero | iteration | per nonzero | peak memory |")
    for nonzeros in args.nonzeros:
        tensor = args.folder / f"planted-{nonzeros:.0e}.h5"
        if not tensor.exists():
            recipe = "--shape=87,10000,9998", f"--nonzeros={nonzeros:.0f}", "--rank=10"
            subprocess.run([*program, "generate", tensor, *recipe], check=True, stdout=sys.stderr)
        settings = "--rank=10", "--set=starts=1", "--set=max_iterations=5", "--set=tolerance=0"
        output, seconds, peak = watch(
            [*program, "fit", tensor, *settings, "--json", "--overwrite", "--output", args.folder / "model.h5"]
        )
        summary = json.loads(output)
        count, iteration = summary["tensors"]["x"]["nonzeros"], summary["per_iteration"]["seconds"]
        times = " | ".join(f"{time:.3g} s | {1e9 * time / count:.3g} ns" for time in (seconds, iteration))
        print(f"| {count:,} | {times} | {peak / 1e9:.1f} GB |", flush=True)
        print(summary["seconds"], file=sys.stderr)


if __name__ == "__main__":
    main()
