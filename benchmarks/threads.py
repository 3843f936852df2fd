"""A fit's peak memory and iteration on several numbers of threads, whatever the machine's cores.

    python benchmarks/threads.py web.tns 1,2,16

The times mean something only where there is a core for each thread.
"""

import argparse
import resource
import subprocess
import sys


def measure(tensor, threads, iterations):
    import hpctensor as ht
    from hpctensor.parallel import communicator

    communicator.usable_cores = lambda: set(range(threads))
    communicator.thread_limits = lambda _: []
    summary = ht.fit(tensor, 16, loss="gaussian", starts=1, max_iterations=iterations, tolerance=0).summary
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"| {threads} | {peak:.2f} GB | {summary['per_iteration']['seconds']:.3f} s | {summary['objective']:.10g} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tensor")
    parser.add_argument("threads", help="as in 1,2,16")
    parser.add_argument("--iterations", type=int, default=8)
    args = parser.parse_args()
    if "," not in args.threads:
        return measure(args.tensor, int(args.threads), args.iterations)
    print("| threads | peak | iteration | objective |", flush=True)
    for threads in args.threads.split(","):
        subprocess.run([sys.executable, __file__, args.tensor, threads, f"--iterations={args.iterations}"], check=True)


if __name__ == "__main__":
    main()
