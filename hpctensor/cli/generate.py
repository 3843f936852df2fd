"""hpctensor generate"""

import math
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from hpctensor.cli.job import AsJson, Assignments, Overwrite, job, parse_assignments, show
from hpctensor.errors import InputError

_SECONDS_BETWEEN_LINES = 5.0


def generate(
    output: Annotated[Path, typer.Argument(help="A name ending in .h5 or .tns. Several tensors get one file each.")],
    shape: Annotated[str | None, typer.Option(help="The modes' lengths, as in 87,10000,9998.")] = None,
    nonzeros: Annotated[float | None, typer.Option(help="Distinct cells in each tensor, as in 1e9.")] = None,
    rank: Annotated[int | None, typer.Option(min=1, max=1024, help="The number of planted components.")] = None,
    tensors: Annotated[int | None, typer.Option(min=1, help="How many tensors share the first mode.")] = None,
    seed: Annotated[int, typer.Option(help="One seed gives the same tensors on any number of processes.")] = 0,
    like: Annotated[Path | None, typer.Option(help="Take the sizes from this configuration or tensor file.")] = None,
    longer: Annotated[float | None, typer.Option(help="With --like: multiply one mode and the nonzeros.")] = None,
    denser: Annotated[float | None, typer.Option(help="With --like: multiply the nonzeros alone.")] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Draw tensors of counts from a planted model, and save them with that model."""
    with job() as comm:
        from hpctensor.cluster.generation import generate_files
        from hpctensor.cluster.likeness import recipe_like
        from hpctensor.cluster.recipe import recipe_of_shape
        from hpctensor.fitting.request import load_config

        for flag, number in {"--nonzeros": nonzeros, "--longer": longer, "--denser": denser}.items():
            if number is not None and not 0 < number < math.inf:
                raise InputError(f"{flag} {number:g}: give a finite number above 0.")
        if like:
            _refuse({"--shape": shape, "--nonzeros": nonzeros, "--tensors": tensors}, "with")
            config = load_config(like, parse_assignments(assignments, rank=rank), comm)
            recipe = recipe_like(config, longer or 1, denser or 1, seed, comm)
            inputs = [like, *config.inputs]
        elif shape and nonzeros and rank:
            _refuse({"--longer": longer, "--denser": denser, "--set": assignments}, "without")
            recipe, inputs = recipe_of_shape(_parse_shape(shape), round(nonzeros), tensors or 1, rank, seed), []
        else:
            raise InputError("Say what to generate, as in --shape 100,200,300 --nonzeros 1e5 --rank 5, or --like FILE.")
        facts = generate_files(recipe, output, inputs, overwrite, comm, _Lines(comm.is_root))
        show(facts, _text, as_json, comm)


def _refuse(flags: dict[str, Any], preposition: str) -> None:
    for flag, given in flags.items():
        if given is not None:
            raise InputError(f"{flag} has no effect {preposition} --like. Remove it.")


def _parse_shape(text: str) -> list[int]:
    lengths = [length.strip() for length in text.split(",")]
    if not all(length.isdecimal() for length in lengths):
        raise InputError(f"--shape {text}: give whole numbers parted by commas, as in 87,10000,9998.")
    return list(map(int, lengths))


class _Lines:
    def __init__(self, visible: bool) -> None:
        self._began, self._next = time.perf_counter(), _SECONDS_BETWEEN_LINES if visible else math.inf

    def __call__(self, name: str, nonzeros: int) -> None:
        if (now := time.perf_counter() - self._began) >= self._next:
            self._next = now + _SECONDS_BETWEEN_LINES
            print(f"[{now:7.1f} s] {name}: {nonzeros:,} nonzeros", file=sys.stderr, flush=True)


def _text(facts: dict[str, Any]) -> str:
    lines = [
        f"Saved {each['path']}: {' x '.join(f'{rows:,}' for rows in each['shape'])}, {each['nonzeros']:,} nonzeros"
        for each in facts["tensors"].values()
    ]
    lines += [f"Saved {facts['planted']}: the planted model"]
    if facts["configuration"]:
        lines += [f"Saved {facts['configuration']}: a configuration for `hpctensor fit`"]
    return "\n".join(lines)
