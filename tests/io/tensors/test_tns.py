import gzip
import math
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpctensor.io.cells import describe

pytestmark = pytest.mark.usefixtures("small_blocks")

LINES = [f"{n % 7 + 1} {n % 5 + 1} {n % 3 + 1} {n + 1}\n" for n in range(60)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    entries=st.lists(st.tuples(st.integers(0, 70_000), st.integers(1, 3), st.integers(1, 99)), min_size=1),
    gaps=st.lists(st.sampled_from([" ", "\t", "  ", " \t"]), min_size=3, max_size=3),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n", "\n\n", " # note\n", "\n# 1 1 1\n"]),
    start=st.sampled_from(["", "\ufeff", "# title\n", "  "]),
    number=st.sampled_from(["{}", "{:.18e}"]),
    name=st.sampled_from(["x.tns", "x.TNS", "x.txt", "x.tns.gz", "x.tns.xz", "x.tns.bz2"]),
)
def test_any_spelling_gives_the_same_cells(save, read, cells, entries, gaps, ending, start, number, name):
    lines, expected = [], Counter()
    for n, (i, j, value) in enumerate(entries):
        lines.append(gaps[n % 3].join(map(number.format, (i, j, value / 8))))
        expected[i, j] += value / 8
    dataset = read(save(name, start + ending.join(lines)))
    assert cells(dataset) == expected
    base = min(1, *(i for i, _ in expected))
    assert [labels.item(0) for labels in dataset.labels.values()] == [base, base]


@pytest.mark.parametrize("name", ["x.tns", "x.tns.gz"])
@pytest.mark.parametrize(
    ("line", "keys", "words"),
    [
        ("1 1 1", {}, "found 3 fields"),
        ("1 1 1 1 1", {}, "found 5 fields"),
        ("1 1.5 1 1", {}, '"1.5" is not a whole number'),
        ("1 1 1 1,5", {}, '"1,5" is not a number'),
        ("1 1 1 1e999", {}, "infinite"),
        ("1 -1 1 1", {}, "index -1 of mode1"),
        ("1 1000000000000 1 1", {}, "index 1000000000000 of mode1"),
        ("1 1 0 1", {"index_base": 1}, "index 0 of mode2"),
        ("1 6 1 1", {"shape": [7, 5, 3]}, "index 6 of mode1 is outside 1 to 5"),
        ("# caf\udce9", {}, "Set tensors.x.encoding"),
    ],
)
def test_a_bad_line_is_named_wherever_it_is_read(save, refusal, name, line, keys, words):
    content = "".join([*LINES[:51], line + "\n", *LINES[51:]]).encode(errors="surrogateescape")
    message = refusal(save(name, content), **keys)
    assert f"{name}, line 52: " in message
    assert words in message


@pytest.mark.parametrize(
    ("content", "keys", "words"),
    [
        ("", {}, "is empty"),
        ("# nothing\n", {}, "is empty"),
        ("1 1 0\n", {}, "is empty"),
        ("1 2\n", {}, "2 to 16"),
        ("1 " * 18, {}, "2 to 16"),
        ("1 1 1\n", {"modes": ["a", "b", "c"]}, "tensors.x.modes names 3"),
        ("1 1 1\n", {"shape": [10**12, 1]}, "tensors.x.shape makes 1,000,000,000,000 rows"),
        ("1 1 1\n", {"modes": {"a": "a", "b": "b"}}, "there is no column"),
    ],
)
def test_what_is_no_tensor_is_refused(save, refusal, content, keys, words):
    assert words in refusal(save("x.tns", content), **keys)


def test_missing_and_damaged_files_are_refused(save, refusal, folder):
    assert "no such file" in refusal(folder / "none-*.tns")
    assert "not an ordinary file" in refusal(folder)
    cut = gzip.compress("".join(LINES).encode())[:-20]
    assert "x.tns.gz cannot be read" in refusal(save("x.tns.gz", lambda path: path.write_bytes(cut)))


def test_a_mode_too_long_for_memory_is_refused(save, refusal, monkeypatch):
    monkeypatch.setattr("hpctensor.backends.memory._group_limits", lambda: [2**32])
    assert "line 2: index 900000000 of mode0 makes" in refusal(save("x.tns", "1 1 1\n900000000 1 1\n"))


def test_the_parts_of_a_tensor_are_found_in_a_folder_that_looks_like_a_pattern(save, read, cells, folder):
    for name, content in {"a.tns": "1 2 3\n", "b.tns.gz": "1 2 4\n0 1 1\n", "c.tns": ""}.items():
        save(f"run[1]/{name}", content)
    assert cells(read([folder / "run[1]/*.tns*", folder / "run[1]/a.tns"])) == {(1, 2): 7, (0, 1): 1}


def test_zeros_are_kept_only_where_absent_cells_are_missing(save, read, cells):
    path = save("x.tns", "1 1 2\n3 1 0\n2 2 nan\n".encode("utf-16"))
    assert len(read(path, encoding="utf-16").labels["mode0"]) == 3
    assert (3, 1) not in cells(read(path, encoding="utf-16"))
    listed = cells(read(path, encoding="utf-16", absent="missing"))
    assert listed[3, 1] == 0
    assert math.isnan(listed[2, 2])


@pytest.mark.parametrize("name", ["x.tns", "x.tns.gz"])
def test_every_process_holds_a_part(save, read, comm, name):
    held = sum(map(len, read(save(name, "".join(LINES))).tensors[0].chunks))
    assert 0.5 < held / (len(LINES) / comm.size) < 1.5


def test_a_shape_may_overflow_an_integer(save, read, comm):
    dataset = read(save("x.tns", "60000 " * 6 + "1\n" + "60000 " * 5 + "59999 2\n" + "60000 " * 6 + "3\n"))
    facts = describe(dataset, comm)["tensors"]["x"]
    assert (facts["shape"], facts["nonzeros"], facts["sum"]) == ([60000] * 6, 2, 6)
