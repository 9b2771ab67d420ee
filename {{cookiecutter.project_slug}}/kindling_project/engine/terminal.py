"""What the commands print. Only rank 0 prints, apart from `warn`."""

import os
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any

from .errors import listing

if TYPE_CHECKING:
    from .preparation.checks import Findings


def say(text: str) -> None:
    """Prints on rank 0. It escapes control characters, as labels and paths may hold anything."""
    if is_first_process():
        encoding = sys.stdout.encoding or "utf-8"
        shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
        print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(text: str) -> None:
    """Prints on any rank, since the trouble may be this node's alone."""
    print(f"Warning: {text}", file=sys.stderr, flush=True)


def is_first_process() -> bool:
    """Says whether this is rank 0. It reads the launcher's variables, to avoid importing torch."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def with_progress[Table: Sized](tables: Iterable[Table], wanted: bool | str) -> Iterator[Table]:
    """Yields the tables, and shows how many rows are done. `auto` shows that only in a terminal."""
    # This import is here because it would slow down --help.
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    enabled = sys.stdout.isatty() if wanted == "auto" else bool(wanted)
    shown = enabled and is_first_process()
    columns = SpinnerColumn(), "{task.completed:,.0f} rows", TimeElapsedColumn()
    with Progress(*columns, disable=not shown, transient=sys.stdout.isatty()) as progress:
        rows = progress.add_task("", total=None)
        for table in tables:
            progress.advance(rows, len(table))
            yield table


def show_scores(scores: dict[str, float], titles: dict[str, str] | None = None) -> str:
    shown = {name: value for name, value in scores.items() if name.split("/")[-1] != "rows"}
    return ", ".join(
        f"{(titles or {}).get(name, name)} {value:.4g}" for name, value in shown.items()
    )


def say_scores(scores: dict[str, float], titles: dict[str, str]) -> None:
    for split in ("initial", "validation", "test"):
        prefix = f"{split}/"
        in_split = {k.removeprefix(prefix): v for k, v in scores.items() if k.startswith(prefix)}
        if in_split:
            rows = f" ({in_split['rows']:,.0f} rows)" if "rows" in in_split else ""
            title = "Test before training" if split == "initial" else split.capitalize()
            say(f"{title}{rows}: {show_scores(in_split, titles)}")


def say_truncated(count: int) -> None:
    if count:
        rows = "1 row is" if count == 1 else f"{count:,} rows are"
        say(f"Warning: {rows} longer than the model's input, and truncated to fit it.")


def _one_line(example: dict[str, Any]) -> str:
    """Describes one of the data report's examples. Long parts are shortened."""
    parts = {name: value for name, value in example.items() if name not in ("row", "pieces")}
    if "words" in parts:
        pairs = zip(parts.pop("words"), parts.pop("tags"), strict=True)
        parts["tags"] = " ".join(word if tag == "O" else f"{word}/{tag}" for word, tag in pairs)
    shown = {name: repr(value) for name, value in parts.items()}
    return ", ".join(
        f"{name} {text if len(text) <= 120 else text[:117] + '...'}" for name, text in shown.items()
    )


def say_data(report: "Findings") -> None:
    counts = [f"{count:,} {split}" for split, count in report["rows"].items() if count]
    say(f"Rows: {', '.join(counts)}")
    if report["target"]:
        labels = report["labels"]
        kinds = {"classes": "one of", "multi_label": "any of", "regression": "a number"}
        named = f" {len(labels)} classes: {listing(labels, 6)}" if labels else ""
        say(f"Target: {kinds[report['target']]}{named}")
    for example in report.get("examples", [])[:2]:
        if text := _one_line(example):
            say(f"Row {example['row']}: {text}")
    if unused := report.get("unused_columns"):
        say(f"Columns that are not used: {listing(unused, 30)}")
    for kind in report["dropped"]:
        first = "row {row} of {file}: {reason}".format(**kind["examples"][0])
        say(f"Dropped {kind['rows']:,}, such as {first}")
    for line in report["notes"]:
        say(line)
    say_warnings(report["warnings"], 15)


def say_warnings(warnings: list[str], most: int) -> None:
    for warning in warnings[-most:]:
        say(f"Warning: {warning}")
    if len(warnings) > most:
        say("The data report has more warnings.")
