"""What the commands print. Only rank 0 speaks."""

import os
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from .errors import listing

Table = TypeVar("Table", bound=Sized)


def say(text: str) -> None:
    """Users' labels and paths may hold anything, so control characters are shown, not obeyed."""
    if is_first_process():
        encoding = sys.stdout.encoding or "utf-8"
        shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
        print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def is_first_process() -> bool:
    """By the launcher's variables, so that a command with no use for torch need not import it."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def with_progress(tables: Iterable[Table], wanted: bool | str) -> Iterator[Table]:
    """Passes the tables on, and shows how many rows are done. `auto` means in a terminal."""
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn  # --help needs none

    shown = is_first_process() and (sys.stdout.isatty() if wanted == "auto" else bool(wanted))
    columns = SpinnerColumn(), "{task.completed:,.0f} rows", TimeElapsedColumn()
    with Progress(*columns, disable=not shown, transient=sys.stdout.isatty()) as progress:
        rows = progress.add_task("", total=None)
        for table in tables:
            progress.advance(rows, len(table))
            yield table


def show_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items() if name != "rows")


def say_scores(scores: dict[str, float]) -> None:
    for split in ("validation", "test"):
        own = {k.partition("/")[2]: v for k, v in scores.items() if k.startswith(f"{split}/")}
        if own:
            rows = f" ({own['rows']:,.0f} rows)" if "rows" in own else ""
            say(f"{split.capitalize()}{rows}: {show_scores(own)}")


def say_truncated(count: int) -> None:
    if count:
        rows = "1 row is" if count == 1 else f"{count:,} rows are"
        say(f"Warning: {rows} longer than the model's input, and cut to fit it.")


def say_data(report: dict[str, Any]) -> None:
    counts = [f"{count:,} {split}" for split, count in report["rows"].items() if count]
    say(f"Rows: {', '.join(counts)}")
    if report["target"]:
        labels = report["labels"]
        kinds = {"classes": "one of", "multi_label": "any of", "regression": "a number"}
        named = f" {len(labels)} classes: {listing(labels, 6)}" if labels else ""
        say(f"Target: {kinds[report['target']]}{named}")
    for kind in report["dropped"]:
        example = "row {row} of {file}: {reason}".format(**kind["examples"][0])
        say(f"Dropped {kind['rows']:,}, such as {example}")
    for line in report["notes"]:
        say(line)
    for warning in report["warnings"][-15:]:
        say(f"Warning: {warning}")
    if len(report["warnings"]) > 15:
        say("The data report has more warnings.")
