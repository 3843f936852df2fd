"""Parses blocks of CSV and its relatives into columns of text."""

import csv
import io
import re
from contextlib import suppress

import numpy as np
import polars as pl

from hpctensor.io.tables.header import Header
from hpctensor.io.text import Block, count


def parse(block: Block, header: Header) -> tuple[np.ndarray, dict[str, pl.Series]]:
    """The line number of each row, and the wanted columns."""
    if (skipped := header.last_line + 1 - block.first_line) > 0:
        rest = b"".join(block.data.split(b"\n", skipped)[skipped:])
        block = Block(block.path, header.last_line + 1, rest)
    lines, columns = _parse_regular(block, header) or _parse_any(block, header)
    # Files that were joined end to end repeat their header.
    is_header = np.ones(len(lines), bool)
    for column, position in header.positions.items():
        name = header.names[position].strip()
        is_header &= columns[column].str.strip_chars("\ufeff ").eq_missing(name).to_numpy()
    return lines[~is_header], {column: cells.filter(~is_header) for column, cells in columns.items()}


def _parse_regular(block: Block, header: Header) -> tuple[np.ndarray, dict[str, pl.Series]] | None:
    """The fast way, for blocks in which every line is one full row. Polars alone would pad a short one."""
    data, separator, width = block.data, header.separator, len(header.names)
    is_quoted = b'"' in data
    if separator == " " or (is_quoted and re.search(rb'(?:^|%s) +"' % re.escape(separator.encode()), data, re.M)):
        return None
    with suppress(pl.exceptions.PolarsError):
        schema = {str(position): pl.String for position in range(width)}
        frame = pl.read_csv(data, has_header=False, separator=separator, schema=schema)
        separators = count(data, separator.encode())
        if is_quoted:
            separators -= sum(int(cells.str.count_matches(separator, literal=True).sum()) for cells in frame)
        if frame.height == count(data, b"\n") and separators == frame.height * (width - 1):
            is_blank = pl.all_horizontal(pl.all().str.contains(r"\S").ne_missing(True))
            rows = frame.select(~is_blank).to_series().arg_true()
            columns = {column: frame.to_series(at).gather(rows) for column, at in header.positions.items()}
            return block.first_line + rows.cast(pl.Int64).to_numpy(), columns
    return None


def _parse_any(block: Block, header: Header) -> tuple[np.ndarray, dict[str, pl.Series]]:
    """Takes blank rows, line breaks in cells and loose quoting, and can say what is wrong."""
    text = re.sub(rf'" +(?=[{header.separator}\n])', '"', block.data.decode())
    records = csv.reader(io.StringIO(text), delimiter=header.separator, skipinitialspace=True, strict=True)
    # A separator at the end of the header makes a column with no name, which rows may leave off.
    named = max(position + 1 for position, name in enumerate(header.names) if name.strip())
    line, lines = block.first_line, []
    columns: dict[str, list[str]] = {column: [] for column in header.positions}
    try:
        for cells in records:
            if any(map(str.strip, cells)):
                if len(cells) < named or any(map(str.strip, cells[len(header.names) :])):
                    raise block.error(
                        line,
                        f"found {len(cells)} fields, but the header has {named}. Correct the line, "
                        f"or put double quotes round a cell that holds {header.separator!r}.",
                    )
                lines.append(line)
                for column, position in header.positions.items():
                    columns[column].append(cells[position])
            line = block.first_line + records.line_num
    except csv.Error as error:
        raise block.error(
            line,
            f'a quoted cell does not end properly ({error}). Close it, and write a quote inside it as "".',
        ) from None
    return np.array(lines, np.int64), {name: pl.Series(cells, dtype=pl.String) for name, cells in columns.items()}
