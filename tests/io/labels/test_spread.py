"""Labels that are spread over the processes give what one process gives."""

import h5py
import numpy as np
import pytest

import hpctensor as ht
from hpctensor.api import fit_config
from hpctensor.config.request import load_config
from hpctensor.config.sources import Source
from hpctensor.cp.ktensor import imported
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.models import write_model
from hpctensor.io.tensors.write import write_tensor
from hpctensor.parallel import labels, spread_array
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.labels import SpreadLabels
from hpctensor.parallel.spread_array import SpreadArray
from hpctensor.runtime.supervision import StopRequests

FORMS = {"text": "User {}é", "integers": "{}", "fractions": "{}.5", "codes": "0{}"}


@pytest.fixture(autouse=True)
def short_modes_are_long(monkeypatch):
    monkeypatch.setattr(labels, "MOST_HELD_WHOLE", 10)
    monkeypatch.setattr(spread_array, "_ITEMS_IN_A_PIECE", 7)


@pytest.fixture
def table(save):
    def table(name, form, numbers, last=""):
        rows = "".join(f"{form.format(n)},{n % 3}\n" for n in np.random.default_rng(0).choice(numbers, 100))
        return {"path": save(name, f"a,b\n{rows}{last}"), "modes": {"a": "a", "b": "b"}}

    return table


@pytest.fixture
def check(comm, cells):
    def check(**tensors):
        sources = {name: Source.model_validate(keys) for name, keys in tensors.items()}
        spread, alone = read_dataset(sources, comm, keep_spread=True), read_dataset(sources, Communicator())
        own = spread.labels["a"]
        assert comm.size == 1 or (isinstance(own, SpreadLabels) and len(own.own) < 0.6 * len(own))
        assert own.dtype == alone.labels["a"].dtype and own.gather().tolist() == alone.labels["a"].gather().tolist()
        assert own.digest() == alone.labels["a"].digest() and own.item(-1) == alone.labels["a"].item(-1)
        assert spread.overlaps == alone.overlaps
        for number, tensor in enumerate(alone.tensors):
            assert spread.tensors[number].spans == tensor.spans
            tensor.chunks = tensor.chunks * comm.is_root
            assert cells(spread, number) == cells(alone, number)
        return spread

    return check


@pytest.mark.parametrize("form", FORMS)
def test_tables_alone_and_coupled(table, check, form):
    x = table("x.csv", FORMS[form], range(40))
    check(x=x)
    check(x=x, y=x)
    check(x=x, y=table("y.csv", FORMS[form], range(35, 90)), z=table("z.csv", FORMS[form], [2, 3, 4, 200]))


@pytest.mark.parametrize("last", ["x", "2.5", "007"])
def test_one_label_on_one_process_decides_the_type_of_all(table, check, last):
    check(x=table("x.csv", "{}", range(-20, 20), f"{last},0\n"))


def test_long_coordinates_in_two_precisions(save, comm):
    grids = {"x": np.arange(40) / 7, "y": (np.arange(40) / 7).astype(np.float32)}
    paths = {name: save(f"{name}.csv", "a,b\n" + "".join(f"{a!s},0\n" for a in own)) for name, own in grids.items()}
    modes = {"a": "a", "b": "b"}
    sources = {name: Source.model_validate({"path": path, "modes": modes}) for name, path in paths.items()}
    assert len(read_dataset(sources, comm, keep_spread=True).labels["a"]) == 40


def test_combined_columns(table, check):
    check(x=table("x.csv", "u{}", range(40)) | {"modes": {"a": {"columns": ["b", "a"]}, "b": "b"}})


def test_tables_with_no_label_in_common(table, refusal):
    tensors = {"x": table("x.csv", "u{}", range(12)), "y": table("y.csv", "v{}", range(12))}
    assert "in common between x (u0 to u11) and y (v0 to v11)" in refusal(tensors=tensors)


def test_tensor_files(table, check, save, folder, comm, refusal):
    check(x={"path": save("x.tns", "1 1 1\n30 2 1\n"), "modes": ["a", "b"]})
    dataset = check(x=table("x.csv", "u{}", range(40)))
    write_tensor(folder / "x.h5", dataset.tensors[0], {m: own.gathered() for m, own in dataset.labels.items()}, comm)
    check(x={"path": folder / "x.h5"})

    def repeat_a_label(path):
        with h5py.File(path, "r+") as file:
            file["labels/a"][-1] = file["labels/a"][0]

    assert "distinct labels" in refusal(save("x.h5", repeat_a_label))


def test_a_model_is_saved_from_the_parts_and_returned_whole(table, read, comm, folder):
    x = table("x.csv", "u{}", range(40))
    keys = {"tensors": {"x": x}, "rank": 1, "starts": 1, "backend": "numpy", "solver": {"max_iterations": 2}}
    config = load_config(keys | {"output": folder / "m.h5"}, {}, comm)
    content = fit_config(config, comm, False, False, StopRequests(), lambda _: None)
    assert isinstance(content.labels["a"], SpreadLabels) == (comm.size > 1)
    write_model(folder / "m.csv", content, comm, overwrite=False)
    model = ht.fit(keys)
    model.save(folder / "whole.csv")
    assert type(model.labels["a"]) is np.ndarray and model.summary["components"] == content.summary["components"]
    assert (
        ht.load(folder / "m.h5").labels["a"].tolist()
        == read(**x).labels["a"].gather().tolist()
        == model.labels["a"].tolist()
    )
    assert (folder / "m.csv").read_text() == (folder / "whole.csv").read_text()


def test_a_label_that_hdf5_cannot_hold_is_refused_on_every_process(folder, comm):
    model = imported(np.ones(1), [np.ones((comm.size, 1))] * 2)
    own = np.array(["a\0b" if comm.index == comm.size - 1 else "c"], object)
    model.labels["mode0"] = SpreadLabels(SpreadArray.of_parts(own, comm))
    with pytest.raises(InputError, match=r"cannot hold the label 'a\\x00b' of mode mode0"):
        write_model(folder / "m.h5", model, comm, overwrite=False)
