"""Parses trial files in VoxCeleb's format (`1 a.wav b.wav`) and in Kaldi's (`a b target`)."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from spkd.errors import SpkdError

IS_TARGET_BY_LABEL = {
    **dict.fromkeys(("1", "1.0", "target", "tgt", "true"), True),
    **dict.fromkeys(("0", "0.0", "nontarget", "non-target", "imp", "impostor", "false"), False),
}
EXPECTED_FORMATS = "`1|0 ENROLLMENT TEST` (VoxCeleb) or `ENROLLMENT TEST target|nontarget` (Kaldi)"
_DELIMITERS = "\t,; "
_COLUMN_NAME_PATTERNS = (r"(enrol|model).*", r"(test|probe|segment).*", r"label|targettype")
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/[AD]|NV|[^\s,;]+[!?])[\t,;]")
"""A first cell such as #N/A or #REF!, which must not turn its trial into a comment."""


class TrialLine(NamedTuple):
    line_number: int
    enrollment_id: str
    test_id: str
    is_target: bool


class _Row(NamedTuple):
    line_number: int
    fields: list[str]


class _Header(NamedTuple):
    delimiter: str
    column_count: int
    column_indices: list[int]  # of the enrollment, the test and the label


def parse_trial_file(path: Path) -> list[TrialLine]:
    """Columns go by position, unless a header names all three."""
    text_lines = list(_iter_lines(path))
    if header := _parse_header(text_lines[0][1]) if text_lines else None:
        rows = [_select_columns(path, header, line_number, line) for line_number, line in text_lines[1:]]
    else:
        rows = [_Row(line_number, _split_fields(line)) for line_number, line in text_lines]
        if rows and _is_positional_header(rows[0].fields):
            del rows[0]
    if not rows:
        raise SpkdError(f"{path} has no trials; expected lines of {EXPECTED_FORMATS}")
    label_column = -1 if header else _find_label_column(path, rows)
    lines = []
    is_target_by_pair: dict[tuple[str, str], bool] = {}
    for line_number, fields in rows:
        if len(fields) != 3 or not _is_label(fields[label_column]):
            raise SpkdError(f"{path}, line {line_number}: got {fields!r:.200}; expected {EXPECTED_FORMATS}")
        is_target = IS_TARGET_BY_LABEL[fields.pop(label_column).lower()]
        enrollment_id, test_id = fields
        if is_target_by_pair.setdefault((enrollment_id, test_id), is_target) != is_target:
            raise SpkdError(
                f"{path}, line {line_number}: {enrollment_id!r} against {test_id!r} has the opposite label "
                "on an earlier line"
            )
        lines.append(TrialLine(line_number, enrollment_id, test_id, is_target))
    return lines


def _iter_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, except blank lines and comments."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SpkdError(f"{path} is not UTF-8 text at byte {error.start}; save it as UTF-8") from None
    for line_number, line in enumerate(text.splitlines(), start=1):
        content = line.strip()
        is_comment = content.startswith("#") and not _SPREADSHEET_ERROR_PATTERN.match(content)
        if content.strip(",;") and not is_comment:
            yield line_number, line


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Keeps the empty cells, except those at the end."""
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _parse_header(line: str) -> _Header | None:
    """Returns None unless exactly one column matches each of _COLUMN_NAME_PATTERNS."""
    for delimiter in _DELIMITERS:
        names = _split_cells(line.lower(), delimiter)
        match [
            [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
            for pattern in _COLUMN_NAME_PATTERNS
        ]:
            case [[enrollment_index], [test_index], [label_index]]:
                return _Header(delimiter, len(names), [enrollment_index, test_index, label_index])
    return None


def _select_columns(path: Path, header: _Header, line_number: int, line: str) -> _Row:
    cells = _split_cells(line, header.delimiter)
    fields = [cells[index] for index in header.column_indices if index < len(cells)]
    if len(cells) > header.column_count or len(fields) < 3 or not all(fields) or not _is_label(fields[-1]):
        raise SpkdError(
            f"{path}, line {line_number}: got {cells!r:.200}; expected the header's {header.column_count} "
            "columns, with both IDs and a label of 1, 0, target or nontarget"
        )
    return _Row(line_number, fields)


def _split_fields(line: str) -> list[str]:
    """Uses the first delimiter that yields a trial or a header, so that names may contain the others."""
    for delimiter in _DELIMITERS:
        fields = [cell for cell in _split_cells(line.strip(), delimiter) if cell]
        if len(fields) == 3 and (
            _is_label(fields[0]) or _is_label(fields[-1]) or _is_positional_header(fields)
        ):
            return fields
    return line.split()


def _is_label(field: str) -> bool:
    return field.lower() in IS_TARGET_BY_LABEL


def _is_positional_header(fields: Sequence[str]) -> bool:
    """A header that puts the test before the enrollment is not accepted, since columns go by position."""
    match [field.lower() for field in fields]:
        case ["label", enrollment_column, _] | [enrollment_column, _, "label" | "targettype"]:
            return not enrollment_column.startswith("test")
    return False


def _find_label_column(path: Path, rows: Sequence[_Row]) -> int:
    """Returns 0 or -1. IDs may be the numbers 0 and 1, so a single row does not decide."""
    first_count, last_count = (sum(_is_label(row.fields[column]) for row in rows) for column in (0, -1))
    if first_count == last_count == len(rows) and rows[0].fields[-1].isdigit():
        raise SpkdError(
            f"{path} has labels in both its first and its last column; write them as target or nontarget, "
            "in the last"
        )
    return 0 if first_count > last_count else -1
