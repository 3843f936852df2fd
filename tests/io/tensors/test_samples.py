import numpy as np
import pytest
import pyttb

from hpctensor.io.cells import describe

# Shapes and sums from NumPy's and SciPy's readers.
SAMPLES = {
    "amino/aminoacid_data.txt.gz": ([5, 201, 61], 6896373.007),
    "amino/aminoacid_data_dense.txt.gz": ([5, 201, 61], 6896373.007),
    "formats/genten/A_tensor.txt": ([4, 3, 2], 300),
    "formats/genten/B_matrix.txt": ([3, 2], 2.1),
    "formats/genten/C_sptensor.txt": ([4, 3, 2], 15),
    "formats/genten/D_matrix.txt": ([2, 2], 1.55),
    "formats/genten/test_sptensor.txt": ([2, 3, 4], 12),
    "formats/matlab_ttb/sptensor_sparse_integer_size_10_8_6_4_rng_1.tns": ([10, 8, 6, 4], 5854),
    "formats/pyttb/matrix.tns": ([4, 2], 36),
    "formats/pyttb/sptensor.tns": ([5, 4, 3], 171),
    "formats/pyttb/sptensor_0_based.tns": ([5, 4, 3], 171),
    "formats/pyttb/tensor.tns": ([3, 3, 3], 378),
    "formats/splatt/small.tns": ([2, 3, 2], 21),
    "formats/splatt/small4.tns": ([2, 2, 3, 3], 25),
    "formats/splatt/small4_zeroidx.tns": ([3, 3, 4, 3], 25),
    "formats/taco/2tensor.mtx": ([32, 32], 510.1),
    "formats/taco/3tensor.tns": ([1073, 1, 7], 3.1),
    "formats/taco/d33.mtx": ([3, 3], 9),
    "formats/taco/ds33.mtx": ([3, 3], 10),
    "formats/taco/rua_32.mtx": ([32, 32], 192901),
    "kinetic/kinetic.npz": ([64, 12, 10, 60], 306220436.333),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_shape_and_sum(shared, read, comm, name):
    facts = describe(read(shared / "data" / name), comm)["tensors"]["x"]
    shape, total = SAMPLES[name]
    assert (facts["shape"], facts["sum"]) == (shape, pytest.approx(total, rel=1e-10))
    assert facts["listed_missing"] == (1754 if "kinetic" in name else 0)


@pytest.mark.parametrize("name", ["pyttb/matrix.tns", "pyttb/tensor.tns", "pyttb/sptensor.tns"])
def test_cells_stand_where_pyttb_puts_them(shared, read, cells, name):
    data = pyttb.import_data(str(path := shared / "data/formats" / name))
    array = data if isinstance(data, np.ndarray) else data.double()
    assert cells(read(path)) == {tuple(np.add(cell, 1)): value for cell, value in np.ndenumerate(array) if value}
