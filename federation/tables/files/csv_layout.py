"""Finds the table in a file that is not plain CSV. CleverCSV detects the separator."""

import csv
import io
import re
from collections import Counter
from dataclasses import replace

from federation.tables.files.csv_cells import CsvOptions
from federation.tables.files.location import Location

NUMBER = re.compile(r"\s*[-+]?[.,]?\d")
"""How one begins, or a date."""

_SAMPLE_CHARS = 16 << 10
_EXCEL_HINT = re.compile(r'"?sep=([\t!#-~])"?[,;\s]*')


def sniff(location: Location, options: CsvOptions) -> CsvOptions:
    """With the `delimiter` and `skip_rows` that were not given."""
    import clevercsv

    with io.TextIOWrapper(location.system.open_input_stream(location.path), options.encoding, "replace") as text:
        sample = text.read(_SAMPLE_CHARS) + text.readline(_SAMPLE_CHARS)
    lines = sample.removeprefix("\ufeff").replace("\0", "").split("\n")
    hint = _EXCEL_HINT.fullmatch(lines[0])
    start = int(bool(hint)) if options.skip_rows is None else options.skip_rows
    separator = options.delimiter or (hint and hint[1])
    if not separator and (content := "\n".join(filter(str.strip, lines[start:]))):
        dialect = clevercsv.Sniffer().sniff(content, delimiters=list(",;\t|"))
        separator = dialect and dialect.delimiter
    separator = separator or ","
    reader = csv.reader(lines[start:], delimiter=separator[0], skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    titles = _titles_in([cells for _, cells in rows]) if options.skip_rows is None and not options.names else 0
    if not (options.delimiter or hint or any(len(cells) > 1 for _, cells in rows[titles:][:1])):
        separator = ","  # It lies within the cells of a lone column.
    start += rows[titles - 1][0] if titles else 0
    if not options.delimiter and _is_padded("".join(lines[start:][:1]), separator):
        separator += " "
    return replace(options, delimiter=separator, skip_rows=start)


def _is_padded(header: str, separator: str) -> bool:
    bare = re.sub(r'"[^"]*"', "x", header).rstrip(f"{separator} ")
    return 0 < bare.count(separator) == bare.count(f"{separator} ")


def _titles_in(rows: list[list[str]]) -> int:
    """How many lie above the first row that names every column. Data is never taken for a title on a mere guess."""
    filled = [number for number, cells in enumerate(rows) if any(cells)]
    if not filled:
        return 0
    width = Counter(len(rows[number]) for number in reversed(filled)).most_common(1)[0][0]
    table = [number for number in filled if len(rows[number]) == width]
    used = {index for number in table for index, cell in enumerate(rows[number]) if cell and index}
    header = next((number for number in table if all(rows[number][index] for index in used)), filled[0])
    if header == filled[0]:
        return header
    names, above = rows[header], [cell for cell in rows[header - 1] if cell]
    numbered = {index for cells in rows[header + 1 :] for index, cell in enumerate(cells) if NUMBER.match(cell)}
    worded = {index for index, name in enumerate(names) if not NUMBER.match(name)}
    is_apart = not above or above[0].startswith("#")
    is_header = (is_apart and bool(worded)) or (len(above) <= max(1, width // 2) and bool(numbered & worded))
    return header if is_header else filled[0]
