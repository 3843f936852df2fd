r"""CSV and its relatives. Polars parses the cells; this module finds the header, says where rows end, and puts cells
whose quotes are text in the quotes that Polars expects.

Cells may be parted by commas, tabs, semicolons, bars or spaces. The header is the first of the top 100 lines that names
the columns, ignoring case, stray spaces and underscores for spaces. It decides the separator. With `header`, the
separator is the one that gives most rows so many fields.

- A title above the header, a blank row, and the header again in any letter case are skipped.
- A header with the columns in another order is refused, and so is a row with another number of fields.
- Rows may each start with a name under no heading, as R writes them. The names are the column `""`. They have to be
  quoted, parted by tabs, or, unless parted by commas, count from 1.

A cell is quoted if it starts with `"`, and the quote that closes it stands just before a separator or the line's end.
It may hold separators, line breaks (in a row of up to 16 MB), and quotes as `""` or, on one line, as `\"`. Any other
quote is text, as in `12" pizza`.

Two things are refused, since they could swallow rows: a quote that opens a cell and is never closed, and a row of
several lines of which two would each be a full row if quotes were text. `quotes: false` takes all quotes as text, and
`quotes: true` takes such a cell as it is.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.tables.first_rows import SAMPLE_ROWS, UnitRows, are_types, pattern_of, unit_rows
from hpctensor.io.tables.header import Positions, Selection, plain
from hpctensor.io.text import TextBlock, TextFile

_SEPARATORS = ",\t;| "
_RAREST_FIRST = "\t|;, "
"""The separators, by how seldom they stand inside a cell."""
_MOST_TITLE_LINES = 100
_QUOTE, _LINE_FEED, _RETURN = b'"\n\r'
_ZEEK_FIELDS = "#fields"


@dataclass(frozen=True)
class Dialect:
    separator: str
    quotes: bool | None
    """The tensor's key: whether quotes enclose cells. With None they do, unless they seem to swallow rows."""

    def whole_records(self, data: bytes) -> int:
        """How many bytes of some lines come before the record whose quoted cell is still open, if there is one."""
        if self.quotes is False or b'"' not in data:
            return len(data)
        codes = np.frombuffer(data, np.uint8)
        if self._is_regular(codes, quotes := np.flatnonzero(codes == _QUOTE)):
            if len(quotes) % 2 == 0:
                return len(data)
            ends = np.flatnonzero((codes == _LINE_FEED) | (codes == _RETURN))
            return int(ends[np.searchsorted(quotes, ends) % 2 == 0].max(initial=-1)) + 1
        start = searched = 0
        for cell in self._cell_with_quote(may_be_open=True).finditer(data):
            start = max(start, *(data.rfind(end, searched, cell.start()) + 1 for end in (b"\n", b"\r")))
            if cell["open"]:
                return start
            searched = cell.end()
        return len(data)

    def regular(self, block: TextBlock, key: str | None) -> bytes:
        """The block as Polars reads it, with its lines as they were. With `key`, a quote left open is refused."""
        data = block.data

        def requoted(cell: re.Match[bytes]) -> bytes:
            if cell["quoted"]:
                return cell["quoted"]
            if cell["escaped"] is not None:
                return b'"%s"' % cell["escaped"].replace(b'\\"', b'""')
            if key and cell[0].lstrip().startswith(b'"') and cell[0].count(b'"') == 1:
                raise block.error(
                    block.first_line + data.count(b"\n", 0, cell.start()),
                    'a quoted cell does not end properly. Close it, and write a quote inside it as "". '
                    f"If quotes are plain text in this file, set {key}.quotes to false.",
                )
            return b'"%s"' % cell[0].replace(b'"', b'""')

        if self.quotes is not False and b'"' in data:
            codes = np.frombuffer(data, np.uint8)
            if len(quotes := np.flatnonzero(codes == _QUOTE)) % 2 or not self._is_regular(codes, quotes):
                data = self._cell_with_quote(may_be_open=False).sub(requoted, data)
        if self.separator == " ":
            quoted = b'("[^"]*")' if self.quotes is not False else b"(?!)()"
            data = re.sub(quoted + rb"|^ +| +$| +(?= )", rb"\1", data, flags=re.MULTILINE)
        return data

    def _is_regular(self, codes: np.ndarray, quotes: np.ndarray) -> bool:
        """Whether the quotes open and close cells in turn. Before the first byte comes the last, a line end."""
        is_edge = np.zeros(256, bool)
        is_edge[[ord(self.separator), _QUOTE, _LINE_FEED, _RETURN]] = True
        return bool(is_edge[codes[quotes[::2] - 1]].all() and is_edge[codes[quotes[1::2] + 1]].all())

    def _cell_with_quote(self, may_be_open: bool) -> re.Pattern[bytes]:
        edge, pad = re.escape(self.separator) + r"\r\n", "" if self.separator == " " else " *+"
        inside, end = '"(?:[^"]++|"")*+', f"{pad}(?=[{edge}])"
        kinds = [
            f'{pad}(?P<quoted>{inside}"){end}',
            *([rf"{pad}(?P<open>{inside}\Z)"] if may_be_open else []),
            rf'{pad}"(?P<escaped>(?:\\"|[^"\r\n])*+)"{end}',  # as R's write.table has it
            f'[^{edge}"]*+"[^{edge}]*+',
        ]
        return re.compile(f"(?<![^{edge}])(?:{'|'.join(kinds)})".encode())


class Records:
    """Where the records of a block lie, and how many fields each has."""

    def __init__(self, block: TextBlock, dialect: Dialect, key: str | None) -> None:
        self.data = dialect.regular(block, key)
        self._dialect = dialect
        self._codes = codes = np.frombuffer(self.data, np.uint8)
        self._breaks = breaks = np.flatnonzero(codes == _LINE_FEED)
        self._is_separator = codes == ord(dialect.separator)
        last_lines = np.arange(len(breaks))
        if dialect.quotes is not False and b'"' in self.data:
            is_outside = ~np.logical_xor.accumulate(codes == _QUOTE)
            last_lines = last_lines[is_outside[breaks]]
            self._is_separator &= is_outside
        self.ends = breaks[last_lines]
        self.heights = np.diff(last_lines, prepend=-1)
        self.lines = block.first_line + last_lines - self.heights + 1
        self._separators_so_far = _count_before(self._is_separator, self.ends)
        self.widths = np.diff(self._separators_so_far, prepend=0) + 1

    def text(self, row: int) -> bytes:
        return self.data[self.ends[row - 1] + 1 if row else 0 : self.ends[row] + 1]

    def columns(self, width: int, positions: list[int]) -> pl.DataFrame:
        """Some columns, without the spaces round their cells."""
        frame = self._parse(self.data, width, positions)
        return frame.select(pl.all().str.strip_chars()) if self._may_be_padded() else frame

    def _may_be_padded(self) -> bool:
        # As signed bytes, every kind of space is at most 32.
        is_edge = self._is_separator.copy()
        is_edge[self.ends] = True
        is_space = (self._codes.view(np.int8) <= ord(" ")) & ~is_edge
        if not is_space.any():
            return False
        is_edge |= self._codes == _QUOTE
        return bool(is_space[0] or (is_space[1:] & is_edge[:-1]).any() or (is_space[:-1] & is_edge[1:]).any())

    def cells(self, rows: list[int], width: int) -> Iterator[list[str]]:
        """Some records, each cut to `width` cells."""
        frame = self._parse(b"".join(map(self.text, rows)), width, None) if rows else pl.DataFrame()
        for row, cells in zip(rows, frame.iter_rows(), strict=True):
            yield [(cell or "").strip() for cell in cells[: self.widths[row]]]

    def filled_past(self, width: int) -> np.ndarray:
        """The records that hold anything after so many fields."""
        rows = np.flatnonzero(self.widths > width)
        if not len(rows):
            return rows
        extra = self.widths[rows] - width
        starts, ends = np.flatnonzero(self._is_separator)[self._separators_so_far[rows] - extra], self.ends[rows]
        padding = b' "' + self._dialect.separator.encode()
        longer = np.flatnonzero(ends - starts > extra)
        return rows[[at for at in longer if self.data[starts[at] : ends[at]].strip(padding)]]

    def hiding_rows(self, width: int) -> np.ndarray:
        """The records in which two or more lines would each have `width` fields, if quotes were text."""
        if len(self.ends) == len(self._breaks):
            return self.ends[:0]
        line_widths = np.diff(_count_before(self._codes == ord(self._dialect.separator), self._breaks), prepend=0) + 1
        full_so_far = np.cumsum(line_widths >= width)[np.cumsum(self.heights) - 1]
        return np.flatnonzero(np.diff(full_so_far, prepend=0) > 1)

    def _parse(self, data: bytes, width: int, positions: list[int] | None) -> pl.DataFrame:
        separator = self._dialect.separator
        # One more column than is wanted, so that a blank line is a row even in a file of one column.
        names = separator.join(map(str, range(width + 1))) + "\n"
        return pl.read_csv(
            names.encode() + data,
            separator=separator,
            quote_char=None if self._dialect.quotes is False else '"',
            columns=positions or range(width),
            infer_schema=False,
            truncate_ragged_lines=True,
        )


@dataclass(frozen=True)
class Header:
    """What the first lines of a delimited file say about how to parse the rest."""

    key: str
    dialect: Dialect
    last_line: int
    names: list[str]
    positions: Positions
    types: list[str] | None = None
    """The row of types under the names, if there is one."""
    units: UnitRows = field(default_factory=dict)
    is_given: bool = False
    """Whether the names come from the key `header`, so that no row repeats them."""
    zeek_types: list[str] | None = None
    """The type of each column, if the file is a log of Zeek's."""

    @property
    def is_zeek(self) -> bool:
        return self.zeek_types is not None

    @property
    def epoch_columns(self) -> list[str]:
        """The wanted columns that hold seconds since 1970."""
        types = dict(enumerate(self.zeek_types or ()))
        return [column for column, at in self.positions.columns.items() if types.get(at) == "time"]

    def parse(self, block: TextBlock) -> tuple[np.ndarray, dict[int, pl.Series]]:
        """The line number of each row, and the wanted columns by their position."""
        records = Records(block.after(self.last_line), self.dialect, self.key)
        if self.dialect.quotes is None and len(hiding := records.hiding_rows(self._named)):
            raise block.error(
                records.lines[hiding[0]],
                "a quoted cell runs over lines that look like rows of their own. Remove the quotes if they are "
                f"stray, or set {self.key}.quotes: false if quotes are text, and true if this is one cell.",
            )
        frame = records.columns(len(self.names), self.positions.all)
        too_long = records.filled_past(len(self.names))
        is_odd = (records.widths < self._named) | _are_blank(frame)
        is_odd[too_long] = True
        if not self.is_given:
            is_odd[np.searchsorted(records.ends, self._header_like(records.data))] = True
        is_event, rows = np.ones(len(is_odd), bool), np.flatnonzero(is_odd).tolist()
        for row, cells in zip(rows, records.cells(rows, len(self.names) + 2), strict=True):
            line = records.lines[row]
            is_event[row] = (any(cells) or row in too_long) and not self._is_header(cells, block, line)
            if is_event[row] and (records.widths[row] < self._named or row in too_long):
                raise block.error(
                    line,
                    f"found {records.widths[row]} fields, but the header has {self._named}. Correct the line, "
                    f"or put double quotes round a cell that holds {self.dialect.separator!r}.",
                )
        frame = frame if is_event.all() else frame.filter(is_event)
        return records.lines[is_event], dict(zip(self.positions.all, frame, strict=True))

    @cached_property
    def _named(self) -> int:
        """A separator at the end of the header makes a column with no name, which rows may leave off."""
        return max(position + 1 for position, name in enumerate(self.names) if name)

    @cached_property
    def _wanted(self) -> dict[int, str]:
        return {position: plain(self.names[position]) for position in self.positions.all}

    def _header_like(self, data: bytes) -> list[int]:
        """Offsets in the rows that may be no events: files that were joined end to end repeat their headers."""
        text, edge = pl.Series([data]).cast(pl.String), re.escape(self.dialect.separator)
        rows = [sorted(self._wanted.values(), key=len)[-3:], *([[max(self.types, key=len)]] if self.types else [])]
        patterns = [f"^#{'' if self.is_zeek else 'q2:'}"] if b"#" in data else []
        for names in rows:
            # To find that a block lacks one word of the row is much quicker than to search it for a pattern.
            words = [word for name in names for word in name.split() if word.isascii()]
            if names[-1] and all(text.str.contains_any([word], ascii_case_insensitive=True).item() for word in words):
                cell = "[ _]+".join(map(re.escape, names[-1].split()))
                patterns.append(f'(?:^|{edge})[ "\ufeff]*{cell}[ "]*(?:{edge}|$)')
        if not patterns or not text.str.contains(pattern := f"(?im){'|'.join(patterns)}").item():
            return []
        lines = text.str.split("\n").explode()
        starts = np.cumsum(lines.str.len_bytes().to_numpy().astype(np.int64) + 1) - 1
        return starts[lines.str.contains(pattern).to_numpy()].tolist()

    def _is_header(self, cells: list[str], block: TextBlock, line: int) -> bool:
        if self.is_given:
            return False
        if cells[0].startswith("#q2:") or cells == self.types:
            return True
        is_comment = self.is_zeek and cells[0].startswith("#")
        if is_comment and cells[0] != _ZEEK_FIELDS:
            return True
        if "n" in pattern_of([cell for cell in cells if cell not in self.names]):
            return False
        names = [plain(cell.strip('\ufeff"')) for cell in cells[is_comment:]]
        names = [""] * (not self.names[0] and len(names) == len(self.names) - 1) + names
        if all(names[position : position + 1] == [name] for position, name in self._wanted.items()):
            return True
        if is_comment or set(self._wanted.values()) <= set(names):
            raise block.error(
                line, "this is a second header, with its columns in another order. Give each part a file of its own."
            )
        return False


def find_header(top: TextBlock, selection: Selection, quotes: bool | None, key: str) -> Header:
    """The first record that names the wanted columns, under the separator that makes it do so."""
    sought = selection.sought
    candidates, last_line = [], _MOST_TITLE_LINES
    for separator in _SEPARATORS:
        # Spaces are the last resort, or a title that mentions the columns would pass for the header.
        if separator != "," and (
            separator.encode() not in top.data or (separator == " " and last_line < _MOST_TITLE_LINES)
        ):
            continue
        records = Records(top, Dialect(separator, quotes), None)
        for row in np.flatnonzero(records.lines <= last_line).tolist():
            [names] = records.cells([row], int(records.widths[row]))
            # R gives the column of row names no heading at all.
            found = len(sought & set(map(plain, names + [""] * separator.isspace())))
            is_split = sum(map(bool, names)) > 1
            if any(names) and (separator != " " or (found == len(sought) and is_split)):
                merit = found, separator != " ", is_split, -records.lines[row], len(names)
                candidates.append((merit, separator, row, names, records))
            if found == len(sought) and is_split:
                last_line = records.lines[row]
                break
    if not candidates:
        raise InputError(f"{top.path} is empty. It needs a line of column names, and a line for each event.")
    _, separator, row, names, records = max(candidates, key=lambda candidate: candidate[:2])
    line = int(records.lines[row] + records.heights[row] - 1)
    dialect, place = Dialect(separator, quotes), f"{top.path}, line {line}"
    below = _rows_after(records, row)
    if names[0] == _ZEEK_FIELDS:
        types = next((cells[1:] for cells in records.cells(below[:1], len(names)) if cells[0] == "#types"), [])
        names = names[1:]
        return Header(key, Dialect(separator, False), line, names, selection.find(names, place), zeek_types=types)
    if _has_row_names(records, below, len(names), separator):
        names = ["", *names]
    sample = _sample(records, below, len(names))
    second = next(iter(sample.values()), [])
    units = unit_rows(names, {at: cells for at, cells in sample.items() if not are_types(cells)})
    return Header(key, dialect, line, names, selection.find(names, place), second if are_types(second) else None, units)


def given_header(top: TextBlock, names: list[str], selection: Selection, quotes: bool | None, key: str) -> Header:
    """For a file whose columns the user has named. The separator is the one that gives most rows so many fields."""
    # Lists of edges often begin with comments.
    comments = next(re.finditer(rb"(?:(?:[#%]+(?:[ \t].*)?)?\n)*", top.data))[0].count(b"\n")
    readings = {each: Records(top.after(comments), Dialect(each, quotes), None) for each in _RAREST_FIRST}
    full = {each: np.sum(own.widths >= len(names)) - len(own.filled_past(len(names))) for each, own in readings.items()}
    separator = max(full, key=full.__getitem__)
    records, last_line = readings[separator], comments
    if len(records.ends) and not full[separator]:
        widths = max(each.widths[0] for each in readings.values())
        raise top.error(comments + 1, f"found {widths} fields, but {key}.header names {len(names)}. Name each column.")
    sample = _sample(records, list(range(len(records.ends)))[:SAMPLE_ROWS], len(names))
    if list(map(plain, sample.get(comments + 1, []))) == list(map(plain, names)):
        last_line += 1
        del sample[last_line]
    positions = selection.find(names, f"{key}.header")
    return Header(key, Dialect(separator, quotes), last_line, names, positions, None, unit_rows(names, sample), True)


def _rows_after(records: Records, header: int) -> list[int]:
    """The first records after a header that are neither blank nor the header again."""
    skipped = b"", records.text(header).strip()
    return [row for row in range(header + 1, len(records.ends)) if records.text(row).strip() not in skipped][
        :SAMPLE_ROWS
    ]


def _sample(records: Records, rows: list[int], width: int) -> dict[int, list[str]]:
    """The cells of some records, by their lines."""
    return dict(zip(records.lines[rows].tolist(), records.cells(rows, width + 2), strict=True))


def top_of(file: TextFile) -> TextBlock:
    """The lines among which a header may be, and a few rows below."""
    lines = (line for block in file.blocks() for line in block.data.splitlines(keepends=True))
    return TextBlock(file.path, 1, b"".join(islice(lines, _MOST_TITLE_LINES + 20)))


def _has_row_names(records: Records, rows: list[int], width: int, separator: str) -> bool:
    """R's write.table gives each row a name of its own, and no heading to the column of names."""
    if not rows or any(records.widths[row] != width + 1 for row in rows) or not len(records.filled_past(width)):
        return False
    names = [cells[0] for cells in records.cells(rows, 1)]
    # Else each row may as well hold a decimal comma, or a label with a space in it.
    is_marked = separator == "\t" or all(records.text(row).startswith(b'"') for row in rows)
    is_counted = separator != "," and names == [str(number + 1) for number in range(len(names))]
    return len(set(names)) == len(names) and (is_marked or is_counted)


def _count_before(flags: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """How many flags are set before each offset. To count them 64 at a time is far quicker than to find them."""
    packed = np.packbits(flags, bitorder="little")
    words = np.pad(packed, (0, -len(packed) % 8)).view("<u8")
    word, bit = offsets >> 6, (offsets & 63).astype(np.uint64)
    return np.cumsum(np.bitwise_count(words), dtype=np.int64)[word] - np.bitwise_count(words[word] >> bit)


def _are_blank(frame: pl.DataFrame) -> np.ndarray:
    if any(not cells.has_nulls() and cells.str.len_bytes().min() for cells in frame):
        return np.zeros(frame.height, bool)
    return np.logical_and.reduce([(cells.fill_null("") == "").to_numpy() for cells in frame], initial=True)
