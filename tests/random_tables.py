"""Random tables of events with awkward labels, and ways to write them in each format."""

import csv
import io
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import date, timedelta
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
from hypothesis import strategies as st
from xopen import xopen

COLUMNS = ("who", "item", "day", "note")
MODES = {"who": "who", "item": "item", "day": {"column": "day", "every": "1d"}}
ENDINGS = ("csv", "tsv", "quoted.csv", "loose.csv", "csv.gz", "r.txt", "jsonl", "parquet", "xlsx")

# Codes that look like numbers, and text that looks like the syntax of some format.
_LABELS = ["3.1", "3.10", "007", "7", "-0", "1e3", "12E3", "1,234", "2538.1000110", "12345678901234567890123", "V58.6"]
_LABELS += ['12" pizza', '"Heat" (1995)', '"', "a, b", "a;b", "a\tb", "two\nlines", "#tag", "=1+1", "été", "{}", "who"]
_labels = st.sampled_from(_LABELS) | st.text('x ,;"\n|é', max_size=3).map("<{}>".format)


@dataclass(frozen=True)
class RandomTable:
    files: list[tuple[str, list[tuple[str, int, date, str]]]]
    """Each file's ending and rows. No file has a day before those of the files ahead of it."""

    @property
    def counts(self):
        """The events in each cell, by the text of its labels."""
        return Counter((who, str(item), day.isoformat()) for _, rows in self.files for who, item, day, _ in rows)

    def under(self, keys):
        """The cells under `random_keys`, by the text of their labels, and how many rows are left out."""
        groups, left_out = defaultdict(list), 0
        for number, (_, rows) in enumerate(self.files):
            for who, item, day, note in rows:
                if "where" in keys and item == 3:
                    left_out += 1
                    continue
                what = f"{number:02}" if "file_column" in keys else str(item)
                groups[f"{who}/{day.day % 2}" if "derive" in keys else who, what, day.isoformat()].append(note)
        return {cell: len(set(notes) if "value" in keys else notes) for cell, notes in groups.items()}, left_out

    def write(self, folder):
        """Writes the files under names that sort in their order, and returns their paths."""
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{number:02}.{ending}" for number, (ending, _) in enumerate(self.files)]
        for path, (ending, rows) in zip(paths, self.files, strict=True):
            _WRITERS.get(ending, _write_delimited)(path, rows)
        return paths

    def write_partitioned(self, folder):
        """Writes all the rows as Parquet files in a folder for each day."""
        for number, (_, rows) in enumerate(self.files):
            for day in {row[2] for row in rows}:
                (part := folder / f"day={quote(day.isoformat())}").mkdir(parents=True, exist_ok=True)
                own = _arrow([row for row in rows if row[2] == day]).drop_columns("day")
                pq.write_table(own, part / f"{number}.parquet")


@st.composite
def random_tables(draw, endings=ENDINGS, most_files=3):
    files = []
    for number in range(draw(st.integers(1, most_files))):
        days = st.integers(2 * number, 2 * number + 1).map(lambda offset: date(2023, 1, 1) + timedelta(offset))
        rows = draw(st.lists(st.tuples(_labels, st.integers(0, 3), days, _labels), min_size=1, max_size=12))
        files.append((draw(st.sampled_from(endings)), rows))
    return RandomTable(files)


@st.composite
def random_keys(draw):
    """A table, and keys for it: any of `header`, `file_column`, `derive` with `where`, and `distinct`."""
    keys, modes = {}, {"who": "who", "what": "item", "day": MODES["day"]}
    if draw(st.booleans()):
        keys["header"] = list(COLUMNS)
    if draw(st.booleans()):
        keys["file_column"] = modes["what"] = "file"
    if draw(st.booleans()):
        keys["derive"] = {"last": "item + 1 > 3", "tagged": "who || '/' || (extract(day from day) % 2)"}
        keys["where"], modes["who"] = {"last": False}, "tagged"
    if draw(st.booleans()):
        keys["value"] = {"distinct": "note"}
    table = draw(
        random_tables(["txt", "txt.gz"] if "header" in keys else ["csv", "tsv", "csv.gz", "jsonl", "parquet", "xlsx"])
    )
    return table, keys | {"modes": modes}


def _write_delimited(path, rows):
    """A .txt file gets no header."""
    text, is_tsv, is_quoted = io.StringIO(), path.suffix == ".tsv", ".quoted" in path.name
    separator = "\t" if is_tsv else ";" if is_quoted else ","
    quoting = csv.QUOTE_ALL if is_quoted else csv.QUOTE_MINIMAL
    # One of them writes whole numbers as pandas does in a column with gaps.
    rows = [(who, float(item) if is_tsv else item, day, note) for who, item, day, note in rows]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([COLUMNS, *rows][".txt" in path.name :])
    with xopen(path, "wb", threads=0) as file:
        file.write(text.getvalue().encode())


def _write_loosely(path, rows):
    """As people type: with spaces after the commas, and quotes only where a cell cannot do without."""

    def cell(text):
        is_bare = not set(text) & set(",\n") and (text == '"Heat" (1995)' or not text.startswith('"'))
        return text if is_bare else '"{}"'.format(text.replace('"', '""'))

    path.write_text("".join(", ".join(cell(str(each)) for each in row) + "\n" for row in [COLUMNS, *rows]), "utf-8")


def _write_as_r(path, rows):
    """As write.table(qmethod="double") does: with spaces between cells, and row names under no heading."""
    named = [(str(number), who, item, str(day), note) for number, (who, item, day, note) in enumerate(rows, 1)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=" ", quoting=csv.QUOTE_NONNUMERIC).writerows([COLUMNS, *named])


def _write_json(path, rows):
    path.write_text("".join(json.dumps(dict(zip(COLUMNS, row, strict=True)), default=str) + "\n" for row in rows))


def _arrow(rows):
    return pa.table(dict(zip(COLUMNS, zip(*rows, strict=True), strict=True)))


def _write_workbook(path, rows):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "default_date_format": "yyyy-mm-dd"}) as workbook:
        sheet = workbook.add_worksheet()
        for number, row in enumerate([COLUMNS, *rows]):
            sheet.write_row(number, 0, row)


_WRITERS = {
    "loose.csv": _write_loosely,
    "r.txt": _write_as_r,
    "jsonl": _write_json,
    "parquet": lambda path, rows: pq.write_table(_arrow(rows), path, row_group_size=3),
    "xlsx": _write_workbook,
}
