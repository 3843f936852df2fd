"""The runs of a scaling study, and the folder that holds their configurations, logs and summaries."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.io.files import reading
from hpctensor.io.outputs import whole_file, writing

SERIES = ("strong", "weak", "nonzeros", "tensors")
FIXED_SETTINGS = {"starts": 1, "init": "random", "solver.tolerance": 0}
"""These leave one descent of a set length, with no race or warm-up before it."""

_RECORD = "study.json"


@dataclass(frozen=True)
class Run:
    series: str
    processes: int
    tensors: int
    """How many of the configuration's tensors, from the first."""
    size: float | None = None
    """For planted tensors, their nonzeros as a multiple of the real ones'."""

    @property
    def name(self) -> str:
        step = {"nonzeros": self.size, "tensors": self.tensors}.get(self.series, self.processes)
        return f"{self.series}-{step:.12g}"


@dataclass(frozen=True)
class Launch:
    """A command for the launcher, and the file that takes its standard output."""

    command: list[str]
    output: Path


@dataclass(frozen=True)
class Study:
    folder: Path
    runs: list[Run]
    threads: int
    repeats: int

    def configuration(self, run: Run) -> Path:
        return self.folder / f"first-{run.tensors}.yaml"

    def scratch(self, run: Run) -> Path:
        """A folder for the planted tensors and the models, which lasts as long as the run."""
        return self.folder / f"{run.name}.scratch"

    def log(self, run: Run) -> Path:
        return self.folder / f"{run.name}.log"

    def summaries(self, run: Run) -> list[Path]:
        return [self.folder / f"{run.name}.fit{repeat + 1}.json" for repeat in range(self.repeats)]

    def launches(self, run: Run) -> Iterator[Launch]:
        program, source, scratch = [sys.executable, "-m", "hpctensor"], self.configuration(run), self.scratch(run)
        if run.size is not None:
            growth = "--longer" if run.series == "weak" else "--denser"
            like = ["--like", str(source), growth, repr(run.size), "--overwrite"]
            yield Launch([*program, "generate", str(scratch / "data.h5"), *like], scratch / "generated.txt")
            source = scratch / "data.yaml"
        options = ["--set", "checkpoint=false", "--output", str(scratch / "model.h5"), "--overwrite", "--json"]
        for summary in self.summaries(run):
            yield Launch([*program, "fit", str(source), *options], summary)


def plan_runs(series: Sequence[str], processes: Sequence[int], sizes: Sequence[float], tensors: int) -> list[Run]:
    """Series that do not vary the processes use the most."""
    runs = {
        "strong": [Run("strong", count, tensors) for count in processes],
        "weak": [Run("weak", count, tensors, count / min(processes)) for count in processes],
        "nonzeros": [Run("nonzeros", max(processes), tensors, size) for size in sizes],
        "tensors": [Run("tensors", max(processes), count + 1) for count in range(tensors)],
    }
    for name in series:
        if name not in SERIES:
            raise InputError(f'--series: there is no series "{name}". Choose from {", ".join(SERIES)}.')
    if "tensors" in series and tensors == 1:
        raise InputError(
            "--series tensors needs a configuration with several tensors. `hpctensor generate --tensors 7` writes one."
        )
    return [run for name in SERIES if name in series for run in runs[name]]


def create_study(study: Study, config: Config, overwrite: bool) -> None:
    folder = study.folder
    with writing(folder):
        if folder.is_dir() and any(folder.iterdir()):
            if not (folder / _RECORD).is_file():
                raise InputError(f"{folder} holds other files than a study's. Choose another --output.")
            if not overwrite:
                raise InputError(f"{folder} already exists. Choose another --output, or pass --overwrite.")
            _discard(read_study(folder))
        folder.mkdir(exist_ok=True)
    record = {"runs": list(map(asdict, study.runs)), "threads": study.threads, "repeats": study.repeats}
    write_text(folder / _RECORD, json.dumps(record, indent=1))
    for run in study.runs:
        write_text(study.configuration(run), _with_first_tensors(config, run.tensors).to_yaml())


def read_study(folder: Path) -> Study:
    path = folder / _RECORD
    if not path.is_file():
        raise InputError(f"{folder} is not a study's folder. Name a configuration, or a folder that `scale` wrote.")
    with reading(path):
        text = path.read_bytes()
    try:
        record = json.loads(text)
        return Study(folder, [Run(**run) for run in record["runs"]], record["threads"], record["repeats"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Remove the folder, and make the study again.") from None


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def _discard(study: Study) -> None:
    """Old times must not be taken for new ones. Files that the study did not write stay."""
    names = ["scaling.csv", "submit.sh", *(f"{series}.png" for series in SERIES)]
    paths = [study.folder / name for name in names]
    for run in study.runs:
        paths += [*study.summaries(run), study.configuration(run), study.log(run), study.folder / f"{run.name}.sbatch"]
    for path in paths:
        path.unlink(missing_ok=True)


def _with_first_tensors(config: Config, count: int) -> Config:
    tensors = dict(list(config.tensors.items())[:count])
    kept = {mode for tensor in tensors.values() for mode in tensor.modes or ()}
    gone = {mode for tensor in config.tensors.values() for mode in tensor.modes or ()} - kept
    update: dict = {"tensors": tensors}
    # A setting for a mode that no tensor has would be refused.
    for key in ("ridge", "l1", "exchange", "nonnegative"):
        if isinstance(given := getattr(config, key), dict):
            update[key] = {mode: value for mode, value in given.items() if mode not in gone}
        elif isinstance(given, list):
            update[key] = [mode for mode in given if mode not in gone]
    return config.model_copy(update=update)
