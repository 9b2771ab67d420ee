"""Samples the few cells of a column that show how it writes its numbers or dates."""

import pyarrow as pa
import pyarrow.compute as pc

from .cells import Cells, is_missing

#: A column's first distinct values decide whether it holds numbers, dates or words.
FIRST_VALUES = 2000
#: Of the later values, this many are kept for each pattern in FORMS.
EACH_FORM = 3
_MARKED_NUMBERS = (
    r"\dMARK(\d\d?|\d{4,})(\D|$)",  # 1.5 and 1.2345 have a decimal mark
    r"(^|\D)(0?|\d{4,})MARK\d",  # and so do 0.123 and 1234.567
    r"\dMARK\d{3}(\D|$)",  # 1.234 can be read two ways
    r"MARK\d{3}[.,]\d",  # 1.234.567 and 1.234,5 have grouped thousands
)
#: Patterns of the values that say something about a column's number or date format.
FORMS = [form.replace("MARK", mark) for form in _MARKED_NUMBERS for mark in (r"\.", ",")] + [
    r"^\s*-?\d{3}\s*$",  # a value such as 987 makes it likelier that 1.234 is a whole number
    r"[$€£¥%(]|\d[ '\x{2019}\x{a0}\x{202f}]\d{3}",  # amounts that are not plain numbers
    r"^\s*(1[3-9]|[23]\d)[./-]\d\d?[./-]",  # the day comes first
    r"^\s*\d\d?[./-](1[3-9]|[23]\d)[./-]",  # the month comes first
]


def representatives(cells: Cells) -> pa.Array:
    """Returns the first distinct values, and any later ones that could change how they are read."""
    distinct = pc.unique(cells)
    distinct = distinct.filter(~is_missing(distinct))
    first, rest = distinct[:FIRST_VALUES], distinct[FIRST_VALUES:]
    if not len(rest):
        return first
    # Among plain numbers, a late 12K is a typo. It must not turn the column into words.
    if pc.mean(pc.match_substring_regex(first, r"\pL")).as_py() < 0.5:
        rest = rest.filter(pc.invert(pc.match_substring_regex(rest, r"\pL")))
    later = [rest.filter(pc.match_substring_regex(rest, form))[:EACH_FORM] for form in FORMS]
    return pc.unique(pa.concat_arrays([first, *later]))


class Sample:
    """The representatives of a file's columns, gathered batch by batch."""

    def __init__(self) -> None:
        self.columns: dict[str, pa.Array] = {}
        #: For a column whose first values are complete, a pattern of the FORMS that it still lacks.
        self._lacking: dict[str, str] = {}

    def add(self, name: str, cells: Cells) -> bool:
        """Adds a batch of a column's cells, and says whether the sample has grown."""
        if name in self._lacking:
            cells = cells.filter(pc.match_substring_regex(cells, self._lacking[name]))
            if not len(cells):
                return False
        before = self.columns.get(name, pa.array([], pa.string()))
        distinct = pc.utf8_trim_whitespace(pc.unique(cells).cast(pa.string()))
        values = representatives(pa.concat_arrays([before, distinct]))
        self.columns[name] = values
        if len(values) >= FIRST_VALUES and len(values) > len(before):
            counts = [pc.sum(pc.match_substring_regex(values, form)).as_py() for form in FORMS]
            lacking = [form for form, n in zip(FORMS, counts, strict=True) if n < EACH_FORM]
            self._lacking[name] = "|".join(lacking) or "^$"
        return len(values) > len(before)
