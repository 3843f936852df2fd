"""The means and deviations of the data that a model was fitted to, by which new data are standardized."""

from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.sources import Source
from hpctensor.ktensor import Ktensors
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Standardization


def recorded_standardization(
    name: str, recorded: Source, model: Ktensors, comm: Communicator
) -> Standardization | None:
    """Reads the table that was fitted again, if it was standardized. Collective."""
    if not (recorded.wide_mode and recorded.table_modes[recorded.wide_mode].standardize):
        return None
    cause = f"Tensor {name} was standardized, so the table that it was fitted to is needed as it was"
    try:
        dataset = read_dataset({name: recorded}, comm)
    except InputError as error:
        raise InputError(f"{cause}. {error}") from None
    if comm.sum([sum(map(len, dataset.tensors[0].chunks))])[0] != model.summary["tensors"][name]["nonzeros"]:
        raise InputError(f"{cause}, but it has changed. Restore it, or fit again.")
    return dataset.standardizations[name]
