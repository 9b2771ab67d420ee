"""Decides when two names are the same, and which cells count as missing.

export.py copies this file beside a model, so it imports nothing from the project.
"""

import re
import unicodedata

#: Cells that mean a missing value, in lower case.
MISSING = ["", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "nan", "nat", "null", "none"]
MISSING += ["#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "inf", "-inf", "infinity"]


def column_key(name: object) -> str:
    """Gives one key to names such as 'Ticket Text', 'ticket_text' and ' TICKET-TEXT '."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return re.sub(r"[\s_-]+", "_", text.strip(" \t\r\n\ufeff"))


def plain_name(text: str) -> str:
    """Removes extra spaces, a final point and a number's final .0, but keeps the letters' case."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).rstrip(".") or text
    is_whole_number = text.endswith(".0") and text[:-2].lstrip("-").isdecimal()
    return text[:-2] if is_whole_number else text


def category_key(text: str) -> str:
    """Gives one key to the spellings of a category, group or series, such as 'Acme' and 'ACME.'."""
    return plain_name(text).casefold()
