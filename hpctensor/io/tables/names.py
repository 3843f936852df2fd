"""Shows a mode's labels by the names that another table gives them."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.files import find_files
from hpctensor.io.labels import label_text
from hpctensor.io.modes import Names
from hpctensor.io.sharing import read_shared
from hpctensor.io.tables.distinct import label_values
from hpctensor.io.tables.header import Wanted
from hpctensor.io.tables.reader import TableReader
from hpctensor.parallel.communicator import Communicator


def named(labels: np.ndarray, lookups: Mapping[str, Names], comm: Communicator) -> np.ndarray:
    """A label with no name stays, and a name that several share is followed by the label. Collective.

    `lookups` are by their keys in the configuration. The first that names a label decides.
    """
    texts = [label_text(label) for label in labels.tolist()]
    names: dict[str, str] = {}
    for key, lookup in lookups.items():
        own = _read(lookup, key, comm)
        if own.keys().isdisjoint(texts):
            raise InputError(f"{lookup.path}: {lookup.key} holds no label such as {texts[0]}. Correct {key}.key.")
        names = own | names
    # Counted in the whole table of names, so that a row's name does not depend on which others occur.
    uses = Counter([*names.values(), *(text for text in texts if text not in names)])
    shown = {text: name if uses[name] == 1 else f"{name} ({text})" for text, name in names.items()}
    result = [shown.get(text, text) for text in texts]
    [(commonest, count)] = Counter(result).most_common(1)
    if count > 1:
        raise InputError(f'{next(iter(lookups))} would call {count} rows "{commonest}". Rename one.')
    return np.array(result, object)


def _read(lookup: Names, key: str, comm: Communicator) -> dict[str, str]:
    with comm.agreement():
        paths = find_files([lookup.path]) if comm.is_root else []
    wanted = Wanted({lookup.key: f"{key}.key"} | dict.fromkeys(lookup.show, f"{key}.show"))
    reader = TableReader(key, comm.broadcast(paths), lookup.encoding, wanted, comm)
    read_shared(reader.tasks, comm)
    own = zip(*(reader.table.columns[column].cast(pl.String) for column in (lookup.key, *lookup.show)), strict=True)
    pairs = [(label, " ".join(filter(None, shown))) for label, *shown in own if label and any(shown)]
    pairs = sorted(set().union(*comm.allgather(pairs)))
    labels = label_values(pl.Series([label for label, _ in pairs], dtype=pl.String), None).tolist()
    names: dict[str, str] = {}
    for label, (_, name) in zip(map(label_text, labels), pairs, strict=True):
        if names.setdefault(label, name) != name:
            raise InputError(f'{lookup.path}: {lookup.key} {label} is both "{names[label]}" and "{name}". Keep one.')
    return names
