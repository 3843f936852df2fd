"""One variable of a NetCDF file, with the names and labels that it has as a DataArray of xarray.

Classic files and NetCDF-4 are read; CDF-5 also needs the package `netCDF4`. The tensor is the only variable with two or
more dimensions, or the one that `array` names, outside any group. The first process reads it whole. Dimensions name the
modes, coordinates label them, and fill values are missing cells.
"""

from pathlib import Path
from typing import Any

from hpctensor.config.given_data import unlabelled
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.tensors.arrays import IndexedTensor, check_cells, dense_chunks


def read_netcdf(path: Path, key: str, source: Source) -> IndexedTensor:
    """Reads the variable whole. Its fill values are missing cells."""
    try:
        import h5netcdf  # noqa: F401
        import xarray
    except ImportError:
        raise InputError(f'{path} is a NetCDF file. To read those, run: pip install "hpctensor[netcdf]"') from None

    with xarray.open_dataset(path, decode_coords="all", decode_timedelta=False) as file:
        variable = _variable(file, source.array, path, key)
        check_cells(variable.shape, f"{path}: {variable.name}")
        try:
            found = unlabelled(key, variable.load(), source.modes if isinstance(source.modes, list) else None)
        except InputError as error:
            raise InputError(str(error).replace(f"{key}.data", f"{path}: {variable.name}")) from None
    return IndexedTensor(found["data"].shape, dense_chunks(found["data"]), modes=found["modes"])


def _variable(file: Any, name: str | None, path: Path, key: str) -> Any:
    """The one that is named, or else the only array of numbers that has several dimensions."""
    arrays = {str(name): own for name, own in file.data_vars.items() if own.ndim > 1 and own.dtype.kind in "biuf"}
    if name is None and len(arrays) == 1:
        [name] = arrays
    if name is None or name not in arrays:
        listing = ", ".join(f"{name} ({' x '.join(map(str, own.dims))})" for name, own in list(arrays.items())[:20])
        raise InputError(f"{path} holds the arrays {listing or '(none)'}. Set {key}.array to the tensor's name.")
    return arrays[name]
