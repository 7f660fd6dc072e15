"""Reads a CSV file as brigade wrote it, or as a spreadsheet saved it again."""

import csv
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from brigade import _files
from brigade._C import UsageError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_MOST_HEADER = 1 << 16  # characters
_CHUNK_ROWS = 1 << 12  # few enough to stay in the cache
_MOST_LINE = 1 << 24  # characters
_MOST_MS = 1e15

# What spreadsheets and data frames write for no value.
_NOTHING = {"", "-", "nan", "na", "n/a", "#n/a", "#num!", "#div/0!", "null", "none", "<na>"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


class Sheet:
    """The columns that are asked for, by name, whatever their order and whatever else there is."""

    def __init__(self, path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.path = path
        self.notes: list[str] = []
        self._required = columns
        self._columns = [*columns, *optional]
        self._delimiter = ","
        self._mark: str | None = None

    def chunks(self) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
        """Some rows' line numbers, and then their cells, column by column."""
        with _text_of(self.path) as file:
            skipped, header = self._find_header(file)
            places = [header.index(c) if c in header else -1 for c in self._columns]
            pick = operator.itemgetter(*places)
            width = max(index for index, name in enumerate(header) if name) + 1
            texts = self._lines(file, needs_last=header[-1] in self._required)
            reader = csv.reader(texts, delimiter=self._delimiter, skipinitialspace=True)
            lines, rows, short = [], [], 0
            try:
                for row in reader:
                    line = skipped + reader.line_num
                    if len(row) < width or not row[places[0]].strip().isdigit():
                        if _is_filler(row, header):
                            continue
                        if short:
                            self._refuse_short(short)
                        if len(row) <= max(places):
                            short = line
                            continue
                    elif short:
                        self._refuse_short(short)
                    if len(row) > len(header) and any(map(str.strip, row[len(header) :])):
                        raise UsageError(
                            f"{self.path}, line {line}: it has {len(row)} cells, and the header "
                            f"{len(header)}. Put quotes around a cell with a '{self._delimiter}'."
                        )
                    row.append("")  # for a column that is not there
                    lines.append(line)
                    rows.append(pick(row))
                    if len(rows) == _CHUNK_ROWS:
                        yield lines, list(zip(*rows, strict=True))
                        lines, rows = [], []
            except csv.Error as error:
                raise UsageError(
                    f"{self.path}, line {skipped + reader.line_num}: {error}."
                ) from None
            if short:
                self.notes.append(f"{self.path.name} ends in half a row, which is left out.")
            if rows:
                yield lines, list(zip(*rows, strict=True))

    def wholes(self, column: str, lines: list[int], cells: Sequence[str], blank: Any) -> list[int]:
        """`blank` stands for an empty cell. If it is None, that is an error."""
        known: dict[str, Any] = {}
        for cell in set(cells):
            text = _bare(cell)
            if _GROUPED.fullmatch(text):
                text = re.sub("[.,]", "", text)
            value = blank if text.lower() in _NOTHING else _whole(text)
            if value is None:
                self._refuse(lines[cells.index(cell)], column, cell, "a whole number")
            known[cell] = value
        return [known[cell] for cell in cells]

    def learn_decimal_mark(self, *columns: Sequence[str]) -> None:
        """From the first number that can be read in one way only."""
        for cell in itertools.chain(*columns) if self._mark is None else ():
            marks = re.findall("[.,]", text := _bare(cell).removesuffix("%"))
            if marks and marks.count(marks[-1]) == 1 and not _GROUPED.fullmatch(text):
                self._mark = marks[-1]
                return

    def numbers(self, column: str, lines: list[int], cells: Sequence[str]) -> list[float]:
        if self._mark == "." or (self._mark is None and self._delimiter == ","):
            try:
                return list(map(float, cells))
            except ValueError:
                pass
        return [self._number(column, line, cell) for line, cell in zip(lines, cells, strict=True)]

    def times(self, column: str, lines: list[int], cells: Sequence[str]) -> list[float]:
        values = self.numbers(column, lines, cells)
        for line, cell, value in zip(lines, cells, values, strict=True):
            if not abs(value) < _MOST_MS:
                self._refuse(line, column, cell, "a time in milliseconds")
        return values

    def _number(self, column: str, line: int, cell: str) -> float:
        text = _bare(cell)
        if text.lower() in _NOTHING:
            return math.nan
        if (
            self._mark is None
            and _GROUPED.fullmatch(text)
            and (self._delimiter != "," or "," in text)
        ):
            raise UsageError(
                f'{self.path}, line {line}: the {column} "{cell}" may have a decimal mark or a '
                "thousands separator. Save the numbers with more decimals."
            )
        mark, separator = ",." if self._mark == "," else ".,"
        if separator in text and not _GROUPED.fullmatch(text.partition(mark)[0]):
            self._refuse(line, column, cell, f"a number with the decimal mark '{mark}'")
        text = text.replace(separator, "").replace(mark, ".").replace("∞", "inf")
        text = f"-{text[1:-1]}" if text[0] + text[-1] == "()" else text
        try:
            return float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            return self._refuse(line, column, cell, "a number")

    def _lines(self, file: Any, needs_last: bool) -> Iterator[str]:
        while line := file.readline(_MOST_LINE + 1):
            if len(line) > _MOST_LINE:
                raise UsageError(f"{self.path} has a line of over {_MOST_LINE:,} characters.")
            if needs_last and line[-1] == self._delimiter:  # a kill came just before the last cell
                line = line[:-1]
            yield line.replace("\0", "")  # a crash can leave these

    def _find_header(self, file: Any) -> tuple[int, list[str]]:
        best: list[str] = []
        for number in range(1, _MOST_TITLE_LINES):
            line = file.readline(_MOST_HEADER).replace("\0", "")
            for self._delimiter in _DELIMITERS:
                header = _labels(next(csv.reader([line], delimiter=self._delimiter), []))
                if set(self._required) <= set(header):
                    if twice := [name for name in self._columns if header.count(name) > 1]:
                        raise UsageError(f"{self.path} has two columns named {twice[0]}. Keep one.")
                    return number, header
                best = max(best, [name for name in self._required if name in header], key=len)
        lacking = ", ".join([name for name in self._required if name not in best][:5])
        raise UsageError(f"{self.path} is not a monitor's table: it has no header with {lacking}.")

    def _refuse(self, line: int, column: str, cell: str, wanted: str) -> Any:
        raise UsageError(f'{self.path}, line {line}: the {column} "{cell:.60}" is not {wanted}.')

    def _refuse_short(self, line: int) -> None:
        raise UsageError(f"{self.path}, line {line}: it has too few cells. Mend or delete it.")


def _text_of(path: Path) -> TextIO:
    with path.open("rb") as file:
        data = file.read(path.stat().st_size)  # a device has no end
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UsageError(f"{path} is a workbook or an archive. Save it as CSV.")
    try:
        return _files.as_text(data)
    except _files.Unreadable as error:
        raise UsageError(f"{path} is not a monitor's table: {error}.") from None


def _labels(row: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip(' \t\r\n\xa0\ufeff"').lower()) for cell in row]


def _is_filler(row: list[str], header: list[str]) -> bool:
    """An empty row, a comment, or the header once more."""
    text = "".join(row).strip("\x1a").strip()
    is_comment = text.startswith("#") and not _SPREADSHEET_ERROR.match(text)
    return not text or is_comment or _labels(row) == header


def _bare(cell: str) -> str:
    return re.sub("[\\s'\u2019]", "", cell).replace("\u2212", "-")


def _whole(text: str) -> int | None:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    return int(value) if value.is_integer() and 0 <= value < 2**62 else None
