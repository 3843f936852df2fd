"""Quotes, headers, and rows that are no events."""

import random

import pytest
from marks import alone

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io import text
from hpctensor.io.dataset import read_dataset
from hpctensor.parallel.communicator import Communicator

pytestmark = pytest.mark.usefixtures("small_blocks")
AB = {"a": "a", "b": "b"}
ZEEK = '#separator \\x09\n#unset_field\t-\n#fields\tb\ta\n#types\ttime\tstring\n1\t"x\n2\t-\n3\ty\n#close\t2023\n'


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_quotes_that_are_text_do_not_move_the_ends_of_rows(save, counts, name, ending):
    rows = '6" nail,1,ok\n' + 'y,2,"first\n""second""\n\nthird"\n' * 9 + '"Up" (2009),3,é 1"\n' + 'z,4,"\n"\n' * 9
    path = save(name, ("\ufeffa,b,c\n" + rows).replace("\n", ending))
    assert counts(path) == {'6" nail': 1, "y": 9, '"Up" (2009)': 1, "z": 9}


def test_a_cell_may_span_the_ranges_of_several_processes(save, counts, refusal):
    rows = 'a,b,c\nx,1,"' + 'say ""no""\n' * 60 + '"\ny,2,"' + "w" * 300_000 + '"\n'
    assert counts(save("t.csv", rows.replace("w" * 299_999, ""))) == counts(save("t.csv", rows)) == {"x": 1, "y": 1}
    assert "line 64: found 2 fields" in refusal(save("t.csv", rows.replace("w" * 299_999, "") + "z,3\n"), modes=AB)


@pytest.mark.parametrize(
    ("separator", "between"),
    [("\t", []), (",", ["x,1,ok"] * 20), (",", ['x,1,""']), (",", ["x, 1, ok"]), (";", [",,", "", "cut short"])],
)
def test_two_stray_quotes_swallow_no_rows(save, counts, refusal, separator, between):
    rows = ["a,b,c", "v,1,ok", 'w,1,"so', *between, 'y,1,long"', "z,1,ok", ""]
    path = save("t.txt", "\n".join(rows).replace(",", separator))
    assert "line 3: a quoted cell runs over lines that look like rows" in refusal(path, modes=AB)
    assert counts(path, quotes=True) == {"v": 1, "w": 1, "z": 1}
    if "cut short" not in between:
        assert counts(path, quotes=False).total() == 4 + len(between)


@alone
def test_an_address_on_two_lines_is_one_cell(save, counts):
    assert counts(save("t.csv", 'a,b,c\nx,1,"1 High St, Leeds\nLS1, UK"\n')) == {"x": 1}


def test_a_quote_that_is_never_closed_is_refused_without_reading_on(save, refusal, monkeypatch):
    monkeypatch.setattr(text, "MAX_RECORD_BYTES", 100)
    path = save("t.csv", 'a,b\nx,1\ny,"2\n' + "z,3\n" * 200 + 'z,4"\n')
    assert "line 3: a quoted cell does not end properly" in refusal(path, modes=AB)


@pytest.mark.parametrize(
    "content",
    [
        "a,b\nx,1\nA , B\ny,2\n",
        'a,b\nx,1\n\ufeff"a","b"\ny,2\n',
        "a\tb\n#q2:types\tcategorical\nx\t1\ny\t2\n",
        "a,b\nstring,int64\nx,1\na,b\nstring,int64\ny,2\n",
        "|a|b|\n|---|---|\n|x|1|\n|y|2|\n",
        '"a" "b"\n"1" "x" 1\n"2" "y" 2\n"a" "b"\n',
        "a b\n1 x 1\n2 y 2\n",
        "a\tb\nBRCA1\tx\t1\nTP53\ty\t2\n",
        "  a   b \n  x   1\n\n  y   2  \n",
    ],
)
def test_headers_types_and_row_names_are_no_events(save, counts, content):
    assert counts(save("t.txt", content)) == {"x": 1, "y": 1}


@pytest.mark.parametrize("header", ["b,a,c", "C,B,A", "c,a,b,d"])
def test_a_second_header_in_another_order_is_refused(save, refusal, header):
    path = save("t.csv", "a,b,c\n" + "x,1,2\n" * 20 + f"{header}\n1,y,2\n")
    assert "line 22: this is a second header" in refusal(path, modes=AB)


@alone
def test_r_escapes_quotes_with_a_backslash_and_its_row_names_are_a_column(save, counts):
    path = save("t.txt", '"a" "b"\n"first" "say \\"no\\"" 1\n"second" "6\\"" 2\n"third" NA 3\n')
    assert counts(path) == {'say "no"': 1, '6"': 1}
    assert counts(path, a="") == {"first": 1, "second": 1, "third": 1}


@alone
def test_a_field_too_many_in_every_row_is_not_taken_for_row_names(save, refusal):
    assert "line 2: found 3 fields" in refusal(save("t.csv", "a,b\n1,2,5\n2,3,5\n"), modes=AB)


def test_broken_quoting_reads_alike_however_the_file_is_cut(save, comm, monkeypatch):
    def outcome(path, job, block_bytes):
        monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
        try:
            dataset = read_dataset({"x": Source.model_validate({"path": path, "modes": AB})}, job)
        except InputError:
            return None
        events = job.sum([sum(int(chunk.values.sum()) for chunk in dataset.tensors[0].chunks)])[0]
        return events, dataset.labels["a"].gather().tolist(), dataset.labels["b"].gather().tolist()

    cells = [*"xxxxxxxx", 'x"', '"x" y', '"x\n"', '"\n\n,"', '"x\\""', ' "x" ', '""', '"x""\ny"', '"\ny,""', 'x""']
    draw, outcomes = random.Random(0).choice, []
    for _ in range(25):
        path = save("t.csv", "a,b\nx,x\n" + "".join(f"{draw(cells)},{draw(cells)}\n" for _ in range(5)))
        outcomes.append(outcome(path, Communicator(), 2**21))
        assert outcome(path, comm, 1) == outcomes[-1]
    assert 0 < outcomes.count(None) < 20


def test_zeek_logs(save, counts, refusal):
    assert counts(save("conn.log", ZEEK * 2)) == {'"x': 2, "y": 2}
    assert "line 11: this is a second" in refusal(save("conn.log", ZEEK + ZEEK.replace("b\ta", "a\tb")), modes=AB)


def test_zeek_has_its_own_marks_for_nothing_and_says_which_columns_are_times(save, counts):
    path = save("dns.log", "#fields\tb\ta\n#types\ttime\tstring\n3600.5\tNA\n7200\tnull\n7300\t(empty)\n")
    assert counts(path) == {"NA": 1, "null": 1}
    hour = {"column": "b", "part": "hour"}
    assert counts(path, a=hour) == counts(path, a=hour | {"unit": "s"}) == {1: 1, 2: 2}
    assert counts(path, a="h", derive={"h": "extract(hour from b)"}, timezone="Asia/Tokyo") == {10: 1, 11: 2}


@alone
def test_a_row_that_has_the_headings_for_labels_is_an_event(save, counts):
    assert counts(save("t.csv", "a,b,n\nx,y,1\na,b,2\nb,a,3\n")) == {"x": 1, "a": 1, "b": 1}


@pytest.mark.parametrize("units", ["nm,name,a.u.", "[nm],-,%", "cm-1,id,1/s\nAvg,Smp,Max"])
def test_a_row_of_units_is_refused_until_it_is_left_out(save, counts, refusal, units):
    rows = "230,p,0.5\n235,q,\n240,p,1e-3\n"
    paths = [save(f"{n}.csv", "a,b,c\n" + (units + "\n") * (n == 2) + rows) for n in range(3)]
    words = [row.split(",")[0] for row in units.split("\n")]
    assert f'2.csv, line 2: a "{words[0]}" stands above numbers' in refusal(paths, modes=AB)
    assert counts(paths, where={"a": {"not": words}}) == {230: 3, 235: 3, 240: 3}
    assert words[0] in counts(paths, a={"column": "a", "type": "text"})


@alone
@pytest.mark.parametrize("rows", ["V58,x\n250,x\n401,y", "V58,7\n250,1\n401,2", "NA,x\n1,y\n2,z", "nm,\n1,y\n2,z"])
def test_a_first_row_that_is_data_or_is_left_out_anyway_is_not_refused(save, read, cells, rows):
    dataset = read(save("t.csv", f"a,b\n{rows}\n"), modes=AB)
    assert sum(cells(dataset).values()) + sum(dataset.tensors[0].left_out.values()) == 3


@alone
@pytest.mark.parametrize("separator", "\t|;, ")
@pytest.mark.parametrize("top", ["", "# edges, of a graph\n%\n", "A,B,C\n"])
def test_header_names_the_columns_of_a_file_that_has_none(save, counts, separator, top):
    path = save("t.txt", (top + 'x,1,"p, q"\n#y,2,r,\n' * 9 + "a,b,c\n").replace(",", separator))
    assert counts(path, header=list("abc")) == {"x": 9, "#y": 9, "a": 1}


@alone
def test_a_header_that_does_not_suit_the_file_is_refused(save, refusal):
    assert "line 1: found 3 fields, but tensors.x.header names 2" in refusal(
        save("t.csv", "x,y,z\n"), modes=AB, header=["a", "b"]
    )
    assert "row of units" in refusal(save("t.csv", "from,to\n1,2\n2,3\n"), modes=AB, header=["a", "b"])
    assert "header has no effect" in refusal(save("t.jsonl", '{"a": 1, "b": 2}\n'), modes=AB, header=["a", "b"])


@alone
@pytest.mark.parametrize("content", [b"SQLite format 3\0\x10\0\1\1" + bytes(99), random.Random(0).randbytes(999)])
def test_a_binary_file_is_called_one(save, refusal, content):
    for keys in ({}, {"modes": AB}):
        assert "is a binary file" in refusal(save("t.db", content), **keys)
    assert "not utf-8 text" in refusal(save("t.csv", "a,b\né,1\n".encode("utf-16")), modes=AB)
