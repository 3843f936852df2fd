import numpy as np
import pytest


def events(path, **mode):
    return {"path": path, "modes": {"who": "who", "when": {"column": "when", **mode}}}


def test_labels_are_joined_and_times_outside_a_tensor_are_not_its_own(save, read, cells):
    calls = save("calls.csv", "who,when\nb10,2023-01-01\nb2,2023-01-03\n")
    texts = save("texts.csv", "who,when\nb10,2023-01-02\na,2023-01-05\n")
    dataset = read(tensors={"calls": events(calls, every="1d"), "texts": events(texts, every="1d")})
    assert dataset.labels["who"].gather().tolist() == ["a", "b2", "b10"]
    assert [tensor.spans for tensor in dataset.tensors] == [(range(3), range(3)), (range(3), range(1, 5))]
    assert dataset.overlaps == {"who": {"calls": 1, "texts": 1}, "when": {"calls": 2, "texts": 2}}
    assert cells(dataset, 1) == {("b10", "2023-01-02"): 1, ("a", "2023-01-05"): 1}


def test_indices_are_matched_as_written(save, read, cells):
    dataset = read(
        tensors={
            "file": {"path": save("x.tns", "1 1 5\n65536 1 6\n"), "modes": ["i", "j"]},
            "array": {"data": np.array([[7], [8]]), "modes": ["i", "k"]},
        }
    )
    assert cells(dataset, 0) == {(1, 1): 5, (65536, 1): 6}
    assert cells(dataset, 1) == {(0, 0): 7, (1, 0): 8}


def test_declared_lengths_must_agree(save, refusal):
    path = save("x.tns", "1 1 5\n")
    message = refusal(tensors={"x": {"path": path, "shape": [2, 1]}, "y": {"path": path, "shape": [3, 1]}})
    assert "mode0 has 2 rows in x (1 to 2), but 3 rows in y" in message


def test_declared_rows_must_start_alike(save, read, refusal, cells):
    x = {"path": save("x.tns", "2 1 5\n"), "shape": [2, 1], "modes": ["i", "j"]}
    y = {"data": np.array([[7], [8]]), "modes": ["i", "k"]}
    assert "rows counted from 1 in x (1 to 2), but rows counted from 0 in y" in refusal(tensors={"x": x, "y": y})
    y["modes"][0] = {"name": "i", "from": 1, "every": 1}
    assert cells(read(tensors={"x": x, "y": y}), 1) == {(1, 0): 7, (2, 0): 8}


@pytest.mark.parametrize(
    ("row", "mode", "words"),
    [
        ("7,2023-01-02", {"every": "1d"}, "text in x (a), but numbers in y (7)"),
        ("b,2023-01-02", {"every": "1d"}, "no label in common between x (a) and y (b)"),
        ("a,2023-01-02", {"every": "1w"}, "Mode when has bins of 1d in x"),
        ("a,2023-01-02", {"part": "weekday"}, "weekday"),
    ],
)
def test_unlike_labels_are_refused(save, refusal, row, mode, words):
    x, y = save("x.csv", "who,when\na,2023-01-02\n"), save("y.csv", f"who,when\n{row}\n")
    assert words in refusal(tensors={"x": events(x, every="1d"), "y": events(y, **mode)})


def test_a_tensor_file_takes_labels_and_meets_a_table(save, read, cells):
    who = {"name": "who", "labels": save("who.txt", "\ufeffb\r\n a \r\nc\r\n\r\n")}
    modes = [{"name": "when", "from": "2023-01-31", "every": "1d"}, who, {"name": "k", "from": 0.1, "every": 0.1}]
    x = {"path": save("x.tns", "1 1 3 5\n3 2 1 6\n"), "modes": modes}
    assert read(**x).labels["who"].gather().tolist() == ["b", "a", "c"]
    dataset = read(tensors={"x": x, "y": events(save("y.csv", "who,when\na,2023-02-02\na,2023-02-04\n"), every="24h")})
    assert cells(dataset) == {("2023-01-31", "b", 0.3): 5, ("2023-02-02", "a", 0.1): 6}
    assert (dataset.tensors[0].spans[0], dataset.tensors[1].spans[1]) == (range(3), range(2, 5))


def test_labels_that_are_numbers_meet_ids_in_any_order(save, read, cells):
    x = {"data": np.array([[1], [2]]), "modes": [{"name": "who", "labels": save("who.txt", "30\n7\n")}, "k"]}
    dataset = read(tensors={"x": x, "y": events(save("y.csv", "who,when\n7.0,1\n8,1\n"))})
    assert (cells(dataset, 0), cells(dataset, 1)) == ({(30, 0): 1, (7, 0): 2}, {(7, 1): 1, (8, 1): 1})


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ("a\n", "has 1 labels, but tensors.x.modes.i has 2 rows"),
        ("name\na\nb\n", "no header"),
        ("7.0\n7.0\n", 'line 2: "7" is on line 1 too'),
        ("a\n\nb\n", "line 2: the label is empty"),
        (b"\xe9\nb\n", "Set tensors.x.modes.i.encoding"),
    ],
)
def test_labels_that_do_not_suit_the_rows_are_refused(save, refusal, labels, words):
    assert words in refusal(data=np.eye(2), modes=[{"name": "i", "labels": save("i.txt", labels)}, "j"])


def test_numbers_meet_the_text_that_spells_them(save, read, cells):
    def coupled(x, y):
        return read(tensors={"x": x, "y": events(save("y.csv", "who,when\n" + "".join(f"{who},1\n" for who in y)))})

    stored = {"data": np.array([[1], [2]]), "modes": [{"name": "who", "labels": save("who.txt", "1.5\n7\n")}, "k"]}
    assert cells(coupled(stored, ["1.50", "7.00", "z"])) == {("1.50", 0): 1, ("7.00", 0): 2}
    versions = events(save("x.csv", "who,when\n1.2,1\n1.9,1\n"))
    assert coupled(versions, ["1.20", "1.9"]).labels["who"].gather().tolist() == ["1.2", "1.20", "1.9"]
