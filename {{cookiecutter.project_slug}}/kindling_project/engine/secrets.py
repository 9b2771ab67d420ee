"""Recognises passwords, tokens and keys, so that they are masked wherever text is written out.

This is a safety net for secrets that are typed literally. The sure way is `${oc.env:NAME}`, which
a run stores unresolved (see runs/references.py).
"""

import os
import re
from typing import Any

MASK = "***"

#: A name that ends in one of these words holds a secret.
SECRET_WORD = re.compile(
    r".*(password|passwd|passphrase|secret|credentials?|authorization|apikey|accesskey|secretkey)|"
    r"pass|pwd|pw|auth|cookies?|creds|jwt|bearer|pat"
)
#: A `key` or a `token` is a secret after one of these words.
SECRET_KINDS = re.compile(
    r"api|access|secret|private|account|licen[cs]e|subscription|signing|encryption|o?auth|master|"
    r"app|sas|ssh|aws|hf|hub|bearer|refresh|session|security|client|consumer|github|gitlab|wandb"
)
#: After one of these words, a `token` is a tokenizer's special token, and no secret.
VOCABULARY_KINDS = re.compile(
    r"unk|unknown|oov|pad|padding|[besc][ol]s|sep|separator|mask|start|end|stop|special|image|blank"
)

#: These match secrets that their form alone gives away.
IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        # scheme://user:password@host
        r"://[^/@\s:]*:(?!\d+/)(?P<secret>[^\s@/][^\s@]*(?:@[^\s@/]*)*)(?=@)",
        # scheme://token@host
        r"://(?P<secret>[^/@\s:]{16,})(?=@)",
        # user:password@host, with no scheme
        r"^[\w.-]+:(?P<secret>[^\s/]+)(?=@(tcp\(|[\w.-]+[:/]))",
        r"\b(Bearer|Basic) (?P<secret>(?=\S*[\d=_])[\w.~+/=-]{6,}|[\w.~+/=-]{20,})",
        r"\b(?P<secret>(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]{30,}|AKIA[A-Z0-9]{16})",
    )
]
#: These match name=value in a URL or a connection string, "name": "value" in JSON, and an HTTP
#: header. The name decides whether the value is a secret.
NAMED_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"(?<![\w.-])(?P<name>[\w.-]+) ?= ?"
        r"(?P<secret>\{[^}]*\}|'[^']*'|\"[^\"]*\"|[^=&;\s][^&;\s]*)",
        r"[\"'](?P<name>[\w-]+)[\"']: *[\"'](?P<secret>[^\"']+)",
        r"^(?P<name>(?i:authorization|cookie|\w+-[\w-]+)): *(?P<secret>.+)",
    )
]


def is_secret(name: str, value: object) -> bool:
    """Decides by the name's last two words. If those are ambiguous, the value's form decides."""
    if value is None or isinstance(value, bool) or value == "":
        return False
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    before, last = ["", "", *words][-2:]
    if last == "id" and before == "key":  # as in aws_access_key_id
        return is_secret("_".join(words[:-1]), value)
    if SECRET_WORD.fullmatch(last):
        return last != "pass" or len(str(value)) > 2  # num_pass=2 is a count.
    if last.endswith("token") and last != "token":
        before, last = last.removesuffix("token"), "token"
    if last in ("key", "token") and SECRET_KINDS.fullmatch(before):
        return True
    text = str(value)
    if last == "token":
        is_special_token = re.fullmatch(r"<.*>|\[.*\]", text) or VOCABULARY_KINDS.fullmatch(before)
        return not is_special_token and (not before or len(text) >= 8)
    looks_random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=%-]{16,}", text)
    return last in ("sig", "signature") or (last == "key" and bool(looks_random))


def hide(text: str) -> str:
    """Masks the secrets within a text, such as an address, a command line or a message."""
    for name, value in os.environ.items():
        # The shell has already expanded $TOKEN, so we search for the variable's value. Short values
        # are skipped, since they may occur in the text by chance.
        distinctive = len(value) >= 16 or (len(value) >= 8 and not value.isalpha())
        if distinctive and value in text and name != "PWD" and is_secret(name, value):
            text = text.replace(value, MASK)
    for pattern in (*IN_TEXT, *NAMED_IN_TEXT):
        text = _mask_matches(pattern, text)
    return text


def _mask_matches(pattern: re.Pattern[str], text: str) -> str:
    position = 0
    while match := pattern.search(text, position):
        name = match.groupdict().get("name")
        secret = match["secret"]
        start, end = match.span("secret")
        in_query = text[: match.start()].endswith(("?", "&")) and name == "key"
        is_placeholder = "${" in secret or secret == "VALUE"
        if not is_placeholder and (name is None or in_query or is_secret(name, secret)):
            text = text[:start] + MASK + text[end:]
            start += len(MASK)
        position = start  # An unmasked value, such as a URL, may contain further name=value pairs.
    return text


def masked(name: str, value: object) -> Any:
    """Returns a config value with its secrets masked. `name` is its dotted key."""
    if name.startswith("data.columns.") or name.endswith(("_target_", "data.column_names")):
        return value
    if isinstance(value, dict):
        return {key: masked(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list):
        is_header = len(value) == 2 and re.fullmatch(r"(?i)authorization|x-[\w-]+", str(value[0]))
        if is_header:
            return [value[0], masked(str(value[0]), value[1])]
        return [masked(name, item) for item in value]
    *sections, key = name.split(".")
    in_secret_section = bool(sections) and bool(SECRET_WORD.fullmatch(sections[-1].lower()))
    if is_secret(key, value) or (in_secret_section and is_secret("secret", value)):
        return MASK
    return hide(value) if isinstance(value, str) else value
