"""Reads CSV and TSV as spreadsheets and people save them. Cells stay text, so that 025 is not turned into 25."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from stream_rl.data.tasks import MAX_TASK_BYTES
from stream_rl.data.text import MAX_ROW_CHARACTERS, row_too_long
from stream_rl.runtime.errors import InputError

_DELIMITERS = ",;\t|"
_TITLE_ROWS, _SAMPLE_ROWS = 50, 200
_FAMILIAR = {"question", "prompt", "problem", "text", "content"}
_COLUMN_NAME = re.compile(r"(?:[^\W\d][\w./#%()-]*(?: [\w./#%()-]+){0,3})?")

_Rows = list[tuple[int, list[str]]]
"""The cells of each row, with the line that the row starts on."""


def table_rows(name: str, blocks: Iterator[str], usual_delimiter: str) -> Iterator[tuple[str, object]]:
    """Each row under the header, with the place where it stands. The file's suffix gives the usual delimiter.

    A row of the wrong width comes as an InputError.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_BYTES))
    first = next(lines := _lines(name, blocks))
    if hint := re.fullmatch(r'"?sep=(.)"?\n', first):  # Excel's way to name the delimiter
        lines, delimiter = itertools.chain(["\n"], lines), hint[1]
    else:
        lines = iter(_without_fence([first, *lines])) if first.startswith("```") else itertools.chain([first], lines)
        lines, sampled = itertools.tee(lines)
        delimiter = _choose_delimiter(name, sampled, usual_delimiter)
        del sampled  # or it would hold on to every line
    rest = _readable(name, _cells(lines, delimiter))
    if not (rows := list(itertools.islice(rest, _TITLE_ROWS))):
        return

    start = _header_index([cells for _, cells in rows])
    header_line, header = rows[start][0], [cell.strip() for cell in rows[start][1]]
    if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
        raise InputError(f"{name}, line {header_line}: the header has the column '{repeated[0]}' twice.")
    needed = max(index for index, column in enumerate(header) if column) + 1
    for line, cells in itertools.chain(rows[start + 1 :], rest):
        if [cell.strip() for cell in cells] == header:
            continue  # files that were joined end to end
        if len(cells) < needed or _filled(cells[needed:]):
            cause = f"the row has {len(cells)} cells, and the header on line {header_line} has {needed}"
            advice = f"A cell that holds {delimiter!r} needs quotes around it."
            yield f"line {line}", InputError(f"{name}, line {line}: {cause}. {advice}")
            continue
        yield f"line {line}", {column: cell.strip(" ") for column, cell in zip(header, cells, strict=False) if column}


def _readable(name: str, rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    for line, cells in rows:
        if not cells:
            raise InputError(
                f"{name}, line {line}: the quotes do not match up, "
                f"or a cell is over the limit of {csv.field_size_limit():,} characters."
            )
        yield line, cells


def _lines(name: str, blocks: Iterator[str]) -> Iterator[str]:
    count, unfinished = 0, io.StringIO()
    for block in blocks:
        *finished, rest = block.split("\n")
        if finished:
            finished[0], unfinished = unfinished.getvalue() + finished[0], io.StringIO()
            # Files that were joined end to end have a byte order mark before each header.
            yield from (line.removeprefix("\ufeff") + "\n" for line in finished)
            count += len(finished)
        unfinished.write(rest)
        if unfinished.tell() > MAX_ROW_CHARACTERS:
            raise row_too_long(name, count + 1)
    yield unfinished.getvalue().rstrip("\x1a")  # DOS ends a file with \x1a


def _without_fence(lines: list[str]) -> list[str]:
    """A table that was copied from a chat comes inside a Markdown code fence."""
    last = next((index for index in reversed(range(len(lines))) if lines[index].strip()), 0)
    if lines[last].strip() == "```":
        lines[0] = lines[last] = "\n"
    return lines


def _choose_delimiter(name: str, lines: Iterator[str], usual: str) -> str:
    delimiters = dict.fromkeys(usual + _DELIMITERS)
    copies = zip(delimiters, itertools.tee(lines, len(delimiters)), strict=True)
    samples = {delimiter: list(itertools.islice(_cells(own, delimiter), _SAMPLE_ROWS)) for delimiter, own in copies}
    best = max(samples, key=lambda delimiter: _fit(samples[delimiter]))
    return usual if best == usual or _is_one_column(name, samples[best], best, usual) else best


def _fit(rows: _Rows) -> int:
    """How many rows have as many cells as the row that would be the header."""
    widths = [len(cells) for _, cells in rows[_first_wide([cells for _, cells in rows]) :]]
    return widths.count(widths[0]) if any(_filled(cells) > 1 for _, cells in rows) else 0


def _is_one_column(name: str, rows: _Rows, delimiter: str, usual: str) -> bool:
    """Tell one column whose cells hold this delimiter from a table under a title. Both start with a lone cell.

    A familiar column name settles it. Otherwise there are three signs of a table: the first line looks like a title,
    the first row that splits looks like a header, and all rows under it are as wide. A file that shows just two of
    them could be either, and is refused.
    """
    wide = _first_wide([cells for _, cells in rows])
    if wide == 0 or len(rows[0][1]) > 1:
        return False
    (first_line, (first,)), (header_line, header), body = rows[0], rows[wide], rows[wide + 1 :]
    if any(_has_familiar(cells) for _, cells in rows[:wide]):
        return True
    if _has_familiar(header):
        return False
    if all(len(cells) == 1 for _, cells in body):  # no other row splits, so a table would have no rows
        return True
    signs = [
        not first.strip().isidentifier() or rows[1][0] > first_line + 1,
        all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in header),
        {len(cells) for _, cells in body} == {len(header)},
    ]
    if sum(signs) == 2:
        raise InputError(
            f"{name}: cannot tell whether line {first_line} is the header of one column, or a title above a header on "
            f"line {header_line}. Add a first line {'sep=' + usual!r} for one column, or else {'sep=' + delimiter!r}."
        )
    return sum(signs) < 2


def _header_index(rows: list[list[str]]) -> int:
    """Titles and notes fill one cell, and a wider table's header more. A familiar column name outranks that."""
    wide = _first_wide(rows)
    familiar = next((index for index, cells in enumerate(rows) if _has_familiar(cells)), wide)
    if all(re.fullmatch(r"\w*", cell.strip()) for cell in rows[wide]):
        # The row could be a header, and yields only to a single column that has been named above it.
        is_title = familiar >= wide or len(rows[familiar]) > 1 or _has_familiar(rows[wide])
        return wide if is_title else familiar
    return familiar


def _cells(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line it starts on. A row that cannot be read has no cells, and is the last.

    It raises nothing, because the rows before a bad quote are still evidence of the delimiter.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if _filled(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        yield line, []


def _first_wide(rows: list[list[str]]) -> int:
    return next((index for index, cells in enumerate(rows) if _filled(cells) > 1), 0)


def _has_familiar(cells: list[str]) -> bool:
    return any(cell.strip().lower() in _FAMILIAR for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
