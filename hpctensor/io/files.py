"""Finding input files, telling their formats apart, opening them and sharing them out."""

import codecs
import glob
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, TypeVar

from hpctensor.errors import InputError, reading
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import own_share

T = TypeVar("T")
Format: TypeAlias = Literal[
    "tns", "sptensor", "mtx", "npy", "npz", "mat", "nc", "hdf5", "csv", "jsonl", "parquet", "xlsx"
]
TABLE_FORMATS = ("csv", "jsonl", "parquet", "xlsx")
_TABLE_ENDINGS = "csv|tsv|txt|dat|log|json|jsonl|ndjson|parquet|pq|xlsx?"

# Each by its ending, with the bytes that its files start with.
_COMPRESSIONS = {
    "gz": rb"\x1f\x8b",
    "xz": rb"\xfd7zXZ",
    "bz2": rb"BZh[1-9](1AY|\x17rE)",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_SIGNATURES = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), start) for name, start in _COMPRESSIONS.items()))
_FORMATS: dict[str, Format] = {
    ".tns": "tns",
    ".sptensor": "sptensor",
    ".mtx": "mtx",
    ".npy": "npy",
    ".npz": "npz",
    ".mat": "mat",
    ".nc": "nc",
    ".nc4": "nc",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".csv": "csv",
    ".tsv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".pq": "parquet",
}


def compression_of(path: Path) -> str | None:
    """The compression that the file's name promises, if any."""
    return ending if (ending := path.suffix.lower()[1:]) in _COMPRESSIONS else None


def packing_of(path: Path) -> str | None:
    """The compression that the file really has: browsers unpack a file and keep its name."""
    with path.open("rb", buffering=0) as file:
        found = _SIGNATURES.match(file.read(8))
    return found.lastgroup if found else None


def format_of(path: Path) -> Format | None:
    """The format that the file's name promises, if any."""
    return _FORMATS.get((path.with_suffix("") if compression_of(path) else path).suffix.lower())


def stem_of(path: Path) -> str:
    """The name without the endings of its format and its compression."""
    return Path(path.stem if compression_of(path) else path.name).stem


def file_label(path: Path) -> str:
    """A relative path less its endings, among them those that a rotated log gets, as in events.csv.1.gz."""
    name = re.split(rf"(?i)(?<=.)\.(?:{_TABLE_ENDINGS})(?![^\W_])", path.name)[0]
    return path.with_name(stem_of(path) if name == path.name else name).as_posix()


def labels_of_files(paths: Sequence[Path]) -> dict[Path, str]:
    """A distinct label for each file: its name, or where names repeat its path from the files' common folder."""
    relative = {path: Path(path.name) for path in paths}
    if len(set(map(file_label, relative.values()))) < len(paths):
        folder = os.path.commonpath([path.parent for path in paths])
        relative = {path: path.relative_to(folder) for path in paths}
    labels = {path: file_label(own) for path, own in relative.items()}
    uses = Counter(labels.values())
    return {path: label if uses[label] == 1 else relative[path].as_posix() for path, label in labels.items()}


def tensor_paths(output: Path, names: Collection[str]) -> dict[str, Path]:
    """One tensor goes to `output`. Several get their names before its ending."""
    stem = stem_of(output)
    ending = output.name.removeprefix(stem)
    return {name: output.with_name(f"{stem}.{name}{ending}") if len(names) > 1 else output for name in names}


def check_format_version(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise InputError(f"{path} has format version {found}, which this hpctensor predates. Upgrade it.")


def find_files(patterns: Sequence[Path]) -> list[Path]:
    """The files that the patterns name, each once. A folder stands for the Parquet files under it."""
    found = []
    for pattern in patterns:
        with reading(pattern):
            # What exists is taken literally, so a folder called "run[1]" is no pattern.
            base = next(path for path in (pattern, *pattern.parents) if path.exists())
            if base == pattern:
                matches = _parquet_files(pattern) or [pattern]
            else:
                names = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
                matches = sorted(filter(Path.is_file, map(base.joinpath, names)), key=lambda path: path.parts)
            if not matches:
                raise InputError(f"{pattern}: no such file. Check the path.")
            if not matches[0].is_file():
                raise InputError(f"{pattern} is not an ordinary file. Name a file, or a pattern such as *.csv.")
        found += matches
    return list(dict.fromkeys(found))


def fixed_folder(pattern: Path) -> Path:
    """The folder under which lie all the files that a pattern can name."""
    folders = (pattern, *pattern.parents) if pattern.is_dir() else pattern.parents
    return next(folder for folder in folders if folder.is_dir() or not re.search(r"[*?[]", str(folder)))


def _parquet_files(folder: Path) -> list[Path]:
    """Spark and Hive keep their own files, and unfinished ones, under names that start with _ or a full stop."""
    paths = [path for path in folder.rglob("*") if format_of(path) == "parquet" and path.is_file()]
    return sorted(path for path in paths if not any(part[0] in "_." for part in path.relative_to(folder).parts))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, decompressed."""
    packing = packing_of(path)
    if packing == "zip" and (member := _zipped_file(path)):
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file
    else:
        with _open(path, "rb", None if packing == "zip" else packing) as file:
            yield file


def refuse_binary(path: Path, encoding: str | None) -> None:
    """For a file in no binary format that we know: refuses it if it begins with bytes that text does not have."""
    with reading(path), open_bytes(path) as file:
        start = file.read(2**12)
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in "a".encode(encoding or "utf-8")
    if not is_wide and re.search(rb"[\x01-\x08\x0e-\x19]|\0{4}", start):
        raise InputError(
            f"{path} is a binary file, in a format that hpctensor does not read. "
            "Save a table as CSV or Parquet, and an array as .npy or NetCDF."
        ) from None


def check_compression(output: Path) -> None:
    if compression_of(output) == "zip":
        raise InputError(f"{output}: zip files are not written. End the name in .gz, .xz, .bz2 or .zst instead.")


def create_bytes(path: Path, compression: str | None) -> IO[bytes]:
    return _open(path, "wb", compression)


def _open(path: Path, mode: Any, compression: Any) -> IO[bytes]:
    if not compression:
        return path.open(mode)
    from xopen import xopen

    # With threads it would start another program, which some MPI libraries do not survive.
    return xopen(path, mode, format=compression, threads=0)


def _zipped_file(path: Path) -> str | None:
    """The one file in a zip archive, or None if the archive is an .npz file, which is a format of its own."""
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files to the archives that it makes.
        names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]
    if names and all(name.endswith(".npy") for name in names) and (len(names) > 1 or not compression_of(path)):
        return None
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files. Unpack it, or zip one file alone.")
    return names[0]


def survey(paths: Sequence[Path], look: Callable[[Path], T], comm: Communicator) -> list[T]:
    """`look(path)` for every path, on every process. Each file is opened by one of them."""
    seen = []
    with comm.agreement():
        for path in paths[comm.index :: comm.size]:
            with reading(path):
                seen.append(look(path))
    by_process = comm.allgather(seen)
    return [by_process[number % comm.size][number // comm.size] for number in range(len(paths))]


def own_ranges(lengths: Sequence[int], comm: Communicator) -> dict[int, range]:
    """This process's even share of files laid end to end: a range for each file's number that it touches."""
    share = own_share(sum(lengths), comm)
    start, stop = share.start, share.stop
    ranges = {}
    for number, length in enumerate(lengths):
        if own := range(max(start, 0), min(stop, length)):
            ranges[number] = own
        start, stop = start - length, stop - length
    return ranges
