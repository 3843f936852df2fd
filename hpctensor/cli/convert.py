"""hpctensor convert"""

from pathlib import Path
from typing import Annotated

import typer

from hpctensor.cli.job import Assignments, Overwrite, job, sources_of


def convert(
    source: Annotated[Path, typer.Argument(help="A tensor file or a configuration.")],
    output: Annotated[Path, typer.Argument(help="A name ending in .h5 or .tns. Several tensors get one file each.")],
    assignments: Assignments = None,
    overwrite: Overwrite = False,
) -> None:
    """Write tensors as HDF5, which loads fastest and keeps the labels, or as FROSTT text."""
    with job() as comm:
        from hpctensor.io.atomic import check_writable
        from hpctensor.io.dataset import read_dataset
        from hpctensor.io.files import format_of
        from hpctensor.io.write import check_tensor_name, tensor_paths, write_tensor
        from hpctensor.parallel.cores import threads_per_process

        check_tensor_name(output)
        sources = sources_of(source, assignments, comm)
        paths = list(tensor_paths(output, sources).values())
        with comm.agreement():
            for path in paths if comm.is_root else []:
                check_writable(path, overwrite)
        dataset = read_dataset(sources, comm, threads_per_process(comm))
        caveat = (
            "" if format_of(output) == "hdf5" else " (rows numbered from 1; only .h5 keeps labels and missing cells)"
        )
        for path, tensor in zip(paths, dataset.tensors, strict=True):
            write_tensor(path, tensor, dataset.labels, comm)
            if comm.is_root:
                print(f"Saved {path}{caveat}", flush=True)
