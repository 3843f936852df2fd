"""Columns from SQL expressions."""

import json
from datetime import datetime

import pandas as pd
import polars as pl
import pytest
from marks import alone
from pydantic import ValidationError

from hpctensor.config.sources import Source

pytestmark = pytest.mark.usefixtures("small_blocks")
TEXT = "b;ip;port;n;m;when;ok\nx;10.1.0.7;80;9;10;13.01.2023 08:00;true\nx;8.8.8.8;;2,5;007;02.01.2023 09:00;FALSE\n"
TYPED = {
    "b": ["x", "x"],
    "ip": ["10.1.0.7", "8.8.8.8"],
    "port": [80.0, None],
    "n": [9.0, 2.5],
    "m": [10, 7],
    "when": [datetime(2023, 1, 13, 8), datetime(2023, 1, 2, 9)],
    "ok": [True, False],
}


@alone
@pytest.mark.parametrize(
    ("expression", "labels"),
    [
        ("split_part(ip, '.', 1) || '.' || split_part(IP, '.', 2)", ["10.1", "8.8"]),
        ("coalesce(port, '(none)')", ["80", "(none)"]),
        ("coalesce(port, 0) + coalesce(m, 0)", [90, 7]),
        ("ip LIKE '10.%'", ["true", "false"]),
        (r"regexp_replace(ip, '\.\d+$', ' (select from) --')", ["10.1.0 (select from) --", "8.8.8 (select from) --"]),
        ("n + m", [19, 9.5]),
        ("(n) + (m)", [19, 9.5]),
        ("n < m", ["true", "true"]),
        ("greatest(n, m) / 2", [5, 3.5]),
        ("least(ip, b)", ["10.1.0.7", "8.8.8.8"]),
        ("m IN (7, 8) AND NOT ok", ["false", "true"]),
        ("CASE WHEN \"when\" >= '2023-01-10' THEN 'late' ELSE lower(b) END", ["late", "x"]),
        ("extract(day FROM when)", [13, 2]),
        ("date(when)", ["2023-01-13", "2023-01-02"]),
        ("CAST(n AS DOUBLE) * 2", [18, 5]),
        ("'all'", ["all", "all"]),
    ],
)
def test_an_expression_gives_the_same_of_text_as_of_typed_columns(save, counts, expression, labels):
    expected = {label: labels.count(label) for label in labels}
    assert counts(save("t.csv", TEXT), derive={"a": expression}) == expected
    assert counts(data=pl.DataFrame(TYPED), derive={"a": expression}) == expected


def test_derived_columns_serve_every_key(save, read, cells):
    path = save("t.csv", "ip,n,t\n" + "10.0.0.1,1,2023-01-05\n8.8.8.8,2,2023-01-05\n" * 9 + "Total,many,\n")
    derive = {
        "local": "ip LIKE '10.%'",
        "ip": "split_part(ip, '.', 1)",
        "twice": "2 * n",
        "due": "t + INTERVAL '1 day'",
    }
    keys = {"derive": derive, "where": {"local": False, "t": {"above": "2023-01-01"}}}
    dataset = read(path, modes={"ip": "ip", "due": {"column": "due", "every": "1d"}}, value={"sum": "twice"}, **keys)
    assert cells(dataset) == {("8", "2023-01-06"): 36}
    assert dataset.tensors[0].left_out == {"t excluded by where": 1, "local excluded by where": 9}
    wide = read(path, modes={"ip": "ip", "what": {"across": ["n", "twice"]}}, **keys)
    assert cells(wide) == {("8", "n"): 2, ("8", "twice"): 4}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "pandas"])
def test_objects_and_lists_are_taken_apart(save, counts, refusal, form):
    rows = [{"b": 1, "who": {"id": 1}, "tags": ["p"]}] * 5 + [{"b": 1, "who": None, "tags": []}]
    rows += [{"b": 1, "who": {"id": 2, "home": {"city": "Oslo", "since": "2023-01-31"}}, "tags": ["q", "r"]}]
    if form == "jsonl":
        source = {"path": save("t.jsonl", "".join(json.dumps(row) + "\n" for row in rows))}
    elif form == "parquet":
        source = {"path": save("t.parquet", lambda path: pd.DataFrame(rows).to_parquet(path))}
    else:
        source = {"data": pd.DataFrame(rows)}
    assert counts(**source, derive={"a": "coalesce(who.home.city, '?')"}) == {"?": 6, "Oslo": 1}
    assert counts(**source, derive={"a": "extract(day from who.home.since) + who.id"}) == {33: 1}
    assert counts(**source, derive={"a": "tags[1]"}) == {"p": 5, "q": 1}
    assert 'derive.a: who has no field "name"' in refusal(
        **source, modes={"a": "a", "b": "b"}, derive={"a": "who.name"}
    )


@alone
@pytest.mark.parametrize(
    "expression",
    [
        "(SELECT max(b) FROM read_csv('{}'))",
        "1 IN (FROM read_csv('{}'))",
        "exists((sElEcT\u00a01 FROM '{}'))",
        "1 IN (/* */ FROM '{}')",
        "1 IN (--\nFROM '{}')",
        "$$'$$ IN (FROM '{}') OR $$'$$",
        "`'` IN (FROM '{}') OR `'`",
        "lag(n) OVER (ORDER BY n)",
        "now()",
        "current_date",
        "random()",
        "b; DROP TABLE t",
        "",
    ],
)
def test_what_could_reach_beyond_the_row_never_gets_to_polars(expression, tmp_path):
    with pytest.raises(ValidationError, match=r"derive\.a"):
        Source.model_validate({"modes": {"a": "a", "b": "b"}, "derive": {"a": expression.format(tmp_path / "t.csv")}})


@alone
@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        *((each, "from its row and nothing else") for each in ("n - avg(n)", "count(*)", "first(ip)", "n > ALL(m)")),
        ("unnest(string_to_array(ip, '.'))", "from its row and nothing else"),
        (r"E'\'' IN (FROM 'absent.csv') OR ''''", "derive.a"),
        ("nope(ip)", "unsupported function"),
        ("ipp || ''", 'no column "ipp". The nearest is "ip". Correct tensors.x.derive.a'),
        ("ip + b", 'line 2: ip "10.1.0.7" is not a number'),
        ("ip, b", "derive.a"),
        ("string_to_array(ip, '.')", "gives a list"),
        ("CAST(ip || '' AS INT)", "derive.a fails on"),
        ("CAST(substr(when, 1, 10) AS DATE)", "needs a format"),
    ],
)
def test_a_wrong_expression_is_refused_with_its_name(save, refusal, expression, complaint):
    try:
        message = refusal(save("t.csv", TEXT), modes={"a": "a", "b": "b"}, derive={"a": expression})
    except ValidationError as error:
        message = str(error)
    assert "derive.a" in message and complaint in message and "absent.csv:" not in message


@alone
def test_an_expression_gets_one_spelling_of_each_letter(files, counts):
    assert counts(files(["Zoe\u0308", "Zo\u00eb"]), a="c", derive={"c": "upper(a)"}) == {"ZO\u00cb": 2}


def test_an_expression_does_not_guess_the_order_of_day_and_month(save, counts, refusal):
    path = save("t.csv", "t,b\n" + "01/02/2023,x\n" * 9)
    message = refusal(path, modes={"a": "a", "b": "b"}, derive={"a": "extract(day from t::date)"})
    assert "no row settles which" in message and "strptime(t, " in message
    assert counts(path, derive={"a": "extract(day from strptime(t, '%m/%d/%Y'))"}) == {2: 9}
