"""A few cells of each column that show how the whole column spells its numbers or dates."""

import pyarrow as pa
import pyarrow.compute as pc

from .cells import Cells, is_missing

#: A column's first distinct values decide whether it holds numbers, dates or words.
FIRST_VALUES = 2000
#: Beyond those, this many values of each form that says something about the spelling are kept.
EACH_FORM = 3
_MARKED_NUMBERS = (
    r"\dMARK(\d\d?|\d{4,})(\D|$)",  # 1.5 and 1.2345 have a decimal mark
    r"(^|\D)(0?|\d{4,})MARK\d",  # and so do 0.123 and 1234.567
    r"\dMARK\d{3}(\D|$)",  # 1.234 can be read two ways
    r"MARK\d{3}[.,]\d",  # 1.234.567 and 1.234,5 have grouped thousands
)
FORMS = [form.replace("MARK", mark) for form in _MARKED_NUMBERS for mark in (r"\.", ",")] + [
    r"^\s*-?\d{3}\s*$",  # which makes it likelier that 1.234 is a whole number
    r"[$€£¥%(]|\d[ '\x{2019}\x{a0}\x{202f}]\d{3}",  # amounts that are not plain numbers
    r"^\s*(1[3-9]|[23]\d)[./-]\d\d?[./-]",  # the day comes first
    r"^\s*\d\d?[./-](1[3-9]|[23]\d)[./-]",  # the month comes first
]


def representatives(cells: Cells) -> pa.Array:
    """The first distinct values, and the later ones that could change how those are read."""
    distinct = pc.unique(cells)
    distinct = distinct.filter(~is_missing(distinct))
    first, rest = distinct[:FIRST_VALUES], distinct[FIRST_VALUES:]
    if not len(rest):
        return first
    # Among plain numbers, a late 12K is a slip. It must not turn the column into words.
    if pc.mean(pc.match_substring_regex(first, r"\pL")).as_py() < 0.5:
        rest = rest.filter(pc.invert(pc.match_substring_regex(rest, r"\pL")))
    later = [rest.filter(pc.match_substring_regex(rest, form))[:EACH_FORM] for form in FORMS]
    return pc.unique(pa.concat_arrays([first, *later]))


class Sample:
    """The representatives of a file's columns, gathered batch by batch."""

    def __init__(self) -> None:
        self.columns: dict[str, pa.Array] = {}
        #: For a column whose first values are complete, one pattern for the forms that it lacks.
        self._lacking: dict[str, str] = {}

    def add(self, name: str, cells: Cells) -> bool:
        """Says whether the sample has grown."""
        if name in self._lacking:
            cells = cells.filter(pc.match_substring_regex(cells, self._lacking[name]))
            if not len(cells):
                return False
        before = self.columns.get(name, pa.array([], pa.string()))
        distinct = pc.utf8_trim_whitespace(pc.unique(cells).cast(pa.string()))
        values = self.columns[name] = representatives(pa.concat_arrays([before, distinct]))
        if len(values) >= FIRST_VALUES and len(values) > len(before):
            counts = [pc.sum(pc.match_substring_regex(values, form)).as_py() for form in FORMS]
            lacking = [form for form, n in zip(FORMS, counts, strict=True) if n < EACH_FORM]
            self._lacking[name] = "|".join(lacking) or "^$"
        return len(values) > len(before)
