"""Files that are read as one give what each gives alone."""

import pytest

from hpctensor.io.tables import reader
from hpctensor.io.tables.delimited import Header

MODES = {"a": "a", "b": "b"}


@pytest.fixture
def among_others(save):
    """A file that comes after several with its first line, and before several more, in any process's share."""

    def among_others(text, header="a,b\n", row="u,x\n"):
        return [save(f"{n}.csv", header + (text if n == 7 else row)) for n in range(15)]

    return among_others


def test_a_header_is_sought_once_and_rows_are_parsed_together(among_others, counts, monkeypatch):
    calls = []
    for owner, name in ((reader, "find_header"), (Header, "parse")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, name=name: calls.append(name) or real(*args))
    assert counts(among_others('"v",y', '\ufeff"a","b"\r\n', '"u",x\r\n')[:7]) == {"u": 7}
    assert calls == ["find_header", "parse"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("v,y", {"v": 1}),
        ("string,int\nv,y\n", {"v": 1}),
        ("\na,b\nstring,int\nv,y\n", {"v": 1}),
        ('"1","v","y"\n"2","w","y"\n', {"v": 1, "w": 1}),
        ('"v\nw",y\n12" pizza,y\n', {"v\nw": 1, '12" pizza': 1}),
    ],
)
def test_a_file_with_a_known_first_line_keeps_its_own_ways(among_others, counts, text, expected):
    assert counts(among_others(text)) == {"u": 14} | expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("v,1\n\nv,1,z\n", "line 4: found 3 fields"), ('"v\nw",1\n\nv,?\n', 'line 5: b "?" is not a number')],
)
def test_a_mistake_is_placed_in_its_own_file(among_others, refusal, text, complaint):
    modes = {"a": "a", "b": {"column": "b", "every": 1}}
    assert f"7.csv, {complaint}" in refusal(among_others(text, row="u,1\n"), modes=modes)


def test_the_next_file_does_not_close_a_quote(among_others, refusal):
    paths = among_others('v,y\nv,"y\n', row='u,12"\n')
    assert "7.csv, line 3: a quoted cell does not end" in refusal(paths, modes=MODES)
