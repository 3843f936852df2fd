"""The commands that describe or convert a file: info, convert and schema."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpctensor.cli.job import AsJson, Assignments, Overwrite, job, show, sources_of
from hpctensor.cli.text import dataset_text, summary_text
from hpctensor.errors import InputError

if TYPE_CHECKING:
    from hpctensor.parallel.communicator import Communicator


def info(
    source: Annotated[Path, typer.Argument(help="A tensor file, a model or a configuration.")],
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Describe a tensor, a model, or the tensors of a configuration."""
    with job() as comm:
        from hpctensor.io.cells import describe
        from hpctensor.io.dataset import read_dataset
        from hpctensor.io.models import IMPORTED, describe_model, is_model
        from hpctensor.parallel.communicator import threads_per_process

        with comm.agreement():
            summary = describe_model(source) if comm.is_root and is_model(source) else None
        summary = comm.broadcast(summary)
        if summary is None:
            sources = sources_of(source, assignments, comm)
            dataset = read_dataset(sources, comm, threads_per_process(comm), keep_spread=True)
            show(describe(dataset, comm), dataset_text, as_json, comm)
        elif assignments:
            raise InputError(f"{source} is a model, so --set would be ignored. Remove it.")
        else:
            show(summary, _imported_text if summary["status"] == IMPORTED else summary_text, as_json, comm)


def _imported_text(summary: dict[str, Any]) -> str:
    [tensor] = summary["tensors"].values()
    shape = " x ".join(f"{rows:,}" for rows in tensor["shape"])
    weights = ", ".join(f"{weight:.6g}" for weight in tensor["weights"])
    return f"A model of rank {summary['rank']} for a tensor of {shape}, from ktensor text\n  weights {weights}"


def convert(
    source: Annotated[Path, typer.Argument(help="A tensor file, a configuration or a model.")],
    output: Annotated[
        Path,
        typer.Argument(
            help="A name ending in .h5, .tns, .sptensor, .mtx or .npz; for a model, in .csv, .ktensor or .h5. "
            "Several tensors get one file each."
        ),
    ],
    form: Annotated[
        str | None,
        typer.Option("--format", help="Whatever the ending: hdf5, tns, sptensor, mtx, npz, splatt or genten."),
    ] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
) -> None:
    """Write tensors or a model for another program, or as HDF5, which loads fastest and keeps the labels.

    Each cell is listed once, in order, with its exact value. Add .gz, .xz, .bz2 or .zst to the name to compress any
    format but HDF5 and .npz. All but HDF5 and FROSTT text state the number of entries first, so their entries wait in a
    temporary file beside the output, at 4 bytes an index and 8 a value. GenTen's programs do not know the first line of
    our sptensor text, which states its index base: give them --format genten.
    """
    with job() as comm:
        from hpctensor.io.models import is_model

        if not comm.broadcast(comm.is_root and is_model(source)):
            _convert_tensors(source, output, form and form.lower(), assignments, overwrite, comm)
        elif form or assignments:
            raise InputError(f"{source} is a model, so {'--format' if form else '--set'} would be ignored. Remove it.")
        else:
            _convert_model(source, output, overwrite, comm)


def _convert_model(source: Path, output: Path, overwrite: bool, comm: "Communicator") -> None:
    from hpctensor.io.models import check_model_name, model_paths, read_model, write_model
    from hpctensor.io.outputs import claimed_outputs
    from hpctensor.parallel.communicator import Communicator

    check_model_name(output)
    # One process writes, so only one needs to hold the model.
    with comm.agreement():
        if comm.is_root:
            model = read_model(source)
            with claimed_outputs(model_paths(output, model.modes), [source, *model.inputs], overwrite, Communicator()):
                for path in write_model(output, model, Communicator(), overwrite):
                    print(f"Saved {path}", flush=True)


def _convert_tensors(
    source: Path, output: Path, form: str | None, assignments: list[str] | None, overwrite: bool, comm: "Communicator"
) -> None:
    from hpctensor.io.dataset import read_dataset
    from hpctensor.io.files import tensor_paths
    from hpctensor.io.outputs import claimed_outputs
    from hpctensor.io.reading import unmatched_warnings
    from hpctensor.io.tensors.write import check_fits_format, output_format, write_tensor
    from hpctensor.parallel.communicator import threads_per_process

    form = output_format(output, form)
    sources = sources_of(source, assignments, comm)
    paths = list(tensor_paths(output, sources).values())
    inputs = [source, *(path for each in sources.values() for path in each.inputs)]
    with claimed_outputs(paths, inputs, overwrite, comm):
        dataset = read_dataset(sources, comm, threads_per_process(comm))
        for path, tensor in zip(paths, dataset.tensors, strict=True):
            check_fits_format(path, tensor, form)
            for warning in unmatched_warnings(tensor.name, tensor.unmatched) if comm.is_root else ():
                print(f"Warning: {warning['message']}", flush=True)
        base = 1 if form in ("tns", "sptensor", "mtx") else 0
        lost = "labels" if form == "npz" else "labels and `absent`"
        caveat = "" if form == "hdf5" else f" (rows numbered from {base}; use .h5 to keep {lost})"
        for path, tensor in zip(paths, dataset.tensors, strict=True):
            write_tensor(path, tensor, dataset.labels, comm, form)
            if comm.is_root:
                print(f"Saved {path}{caveat}", flush=True)


def schema() -> None:
    """Print the JSON Schema of a configuration, for an editor."""
    from hpctensor.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
