"""Parses blocks of CSV and its relatives into columns of text."""

import csv
import io
import re
from contextlib import suppress

import numpy as np
import polars as pl

from hpctensor.io.tables.header import Header
from hpctensor.io.text import Block, count


def parse(block: Block, header: Header) -> tuple[np.ndarray, dict[int, pl.Series]]:
    """The line number of each row, and the wanted columns by their position."""
    block = block.after(header.last_line)
    lines, columns = _parse_regular(block, header) or _parse_any(block, header)
    # Files that were joined end to end repeat their header.
    is_header = np.ones(len(lines), bool)
    for position, cells in columns.items():
        is_header &= cells.fill_null("").str.strip_chars("\ufeff ").eq(header.names[position].strip()).to_numpy()
        if not is_header.any():
            return lines, columns
    return lines[~is_header], {position: cells.filter(~is_header) for position, cells in columns.items()}


def _parse_regular(block: Block, header: Header) -> tuple[np.ndarray, dict[int, pl.Series]] | None:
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
            rows = _filled_rows(frame)
            frame = frame if len(rows) == frame.height else frame[rows]
            return block.first_line + rows, {at: frame.to_series(at) for at in header.chosen.positions}
    return None


def _filled_rows(frame: pl.DataFrame) -> np.ndarray:
    is_blank = np.ones(frame.height, bool)
    for cells in frame:
        is_blank &= cells.str.contains(r"\S").ne_missing(True).to_numpy()
        if not is_blank.any():
            break
    return np.flatnonzero(~is_blank)


def _parse_any(block: Block, header: Header) -> tuple[np.ndarray, dict[int, pl.Series]]:
    """Takes blank rows, line breaks in cells and loose quoting, and can say what is wrong."""
    text = re.sub(rf'" +(?=[{header.separator}\n])', '"', block.data.decode())
    records = csv.reader(io.StringIO(text), delimiter=header.separator, skipinitialspace=True, strict=True)
    # A separator at the end of the header makes a column with no name, which rows may leave off.
    named = max(position + 1 for position, name in enumerate(header.names) if name.strip())
    line, lines = block.first_line, []
    columns: dict[int, list[str]] = {position: [] for position in header.chosen.positions}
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
                for position, column in columns.items():
                    column.append(cells[position])
            line = block.first_line + records.line_num
    except csv.Error as error:
        raise block.error(
            line,
            f'a quoted cell does not end properly ({error}). Close it, and write a quote inside it as "".',
        ) from None
    return np.array(lines, np.int64), {at: pl.Series(cells, dtype=pl.String) for at, cells in columns.items()}
