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


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("between", [0, 20])
def test_two_stray_quotes_swallow_no_rows(save, counts, refusal, separator, between):
    rows = 'a,b,c\nv,1,ok\nw,1,"so\n' + "x,1,ok\n" * between + 'y,1,long"\nz,1,ok\n'
    path = save("t.txt", rows.replace(",", separator))
    assert "line 3: a quoted cell runs over lines that look like rows" in refusal(path, modes=AB)
    assert counts(path, quotes=False).total() == 4 + between
    assert counts(path, quotes=True) == {"v": 1, "w": 1, "z": 1}


@alone
def test_an_address_on_two_lines_is_one_cell(save, counts):
    assert counts(save("t.csv", 'a,b,c\nx,1,"1 High St\nLeeds, LS1, UK"\n')) == {"x": 1}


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
