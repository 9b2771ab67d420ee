"""Memory and time on awkward inputs: python benchmarks/bounds.py [CASE ...]

Each row is a whole command on one core, under a memory cap, and a row that fails does not stop the
others. The script then ends with an error. Linux only.
"""

import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import awkward_inputs as inputs
from capped import CAP_CPU_SECONDS, CAP_GB, Outcome, run_capped
from common import HERE, PROJECT, header, row

#: The runs that only make a model to predict with are not measured, and get more room.
SETUP_CAP_GB = 4.0
SHEET_ROWS = 1_000_000
#: A command that is meant to refuse its input prints this.
REFUSAL = "past the limit of"


class Trial(NamedTuple):
    name: str
    done: Outcome
    #: The command must print this text to have passed.
    expected: str
    most_cpu_seconds: float = math.inf

    @property
    def fault(self) -> str | None:
        done = self.done
        if done.excess:
            return done.excess
        if done.exit_code != (1 if self.expected == REFUSAL else 0):
            return f"exit code {done.exit_code}"
        unwanted = "Traceback" in done.output or "no prediction for" in done.output
        if unwanted or self.expected not in done.output:
            return "unexpected output"
        if done.cpu_seconds > self.most_cpu_seconds:
            return f"over {self.most_cpu_seconds} CPU seconds"
        return None


def train(folder: Path, experiment: str, name: str, *options: str, cap: float = CAP_GB) -> Outcome:
    """Trains for two steps from a cold cache, and then scores and writes the report."""
    options += ("trainer.max_steps=2", f"run_dir={name}", f"data.cache_dir={name}_cache")
    return run_capped(folder, PROJECT / "train.py", f"+experiment={experiment}", *options, cap=cap)


def predict(folder: Path, source: str, output: str, cpu_cap: float = CAP_CPU_SECONDS) -> Outcome:
    options = "run_dir=model", f"input={source}", f"output={output}"
    return run_capped(folder, PROJECT / "predict.py", *options, cpu_cap=cpu_cap)


class SetupError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def require(outcome: Outcome) -> None:
    if outcome.exit_code:
        raise SetupError(outcome)


def baseline(folder: Path) -> Iterator[Trial]:
    done = train(folder, "tabular", "model")
    yield Trial("train.py, the sample table of 400 rows", done, "Report:")
    done = predict(folder, str(PROJECT / "samples/subscribers.csv"), "out.csv")
    yield Trial("predict.py, the sample table of 400 rows", done, "Rows: 400.")


def wide_rows(folder: Path) -> Iterator[Trial]:
    inputs.write_table(folder / "train.csv", rows=500, columns=2000, classes=2)
    require(train(folder, "tabular", "model", "data.path=train.csv", cap=SETUP_CAP_GB))
    for rows in (2000, 20_000):
        inputs.write_table(folder / "new.csv", rows, columns=2000, classes=2)
        done = predict(folder, "new.csv", f"{rows}.csv", cpu_cap=CAP_CPU_SECONDS * rows // 2000)
        yield Trial(f"predict.py, {rows:,} rows of 2,000 columns", done, f"Rows: {rows:,}.")


def long_row(folder: Path) -> Iterator[Trial]:
    require(run_capped(folder, HERE / "awkward_inputs.py", "bert", cap=SETUP_CAP_GB))
    require(train(folder, "token_classification", "model", "model.name=bert", cap=SETUP_CAP_GB))
    for words in (200_000, 2_000_000):
        inputs.write_long_row(folder / "new.txt", words)
        done = predict(folder, "new.txt", f"{words}.jsonl")
        yield Trial(f"predict.py, one row of {words:,} words to tag", done, "Rows: 1.")


def many_classes(folder: Path) -> Iterator[Trial]:
    inputs.write_table(folder / "train.csv", rows=16_000, columns=2, classes=4000)
    inputs.write_table(folder / "test.csv", rows=20_000, columns=2, classes=4000)
    done = train(folder, "tabular", "run", "data.path=train.csv", "data.test_path=test.csv")
    yield Trial("train.py, 20,000 test rows of 4,000 classes", done, "Report:", most_cpu_seconds=30)


def unused_sheet(folder: Path) -> Iterator[Trial]:
    for name, description, write in (
        ("stray", "with a stray cell in row {:,}", inputs.write_stray_cell_workbook),
        ("numbers", "of {:,} rows of numbers", inputs.write_numbers_workbook),
        ("texts", "of {:,} rows of texts", inputs.write_texts_workbook),
    ):
        write(folder / "book.xlsx", SHEET_ROWS)
        done = train(folder, "tabular", name, "data.path=book.xlsx")
        yield Trial(f"train.py, an unused sheet {description.format(SHEET_ROWS)}", done, "Report:")


def compressed_table(folder: Path) -> Iterator[Trial]:
    """The small file is measured before it is parsed, and the large one while it is parsed."""
    for gigabytes in (2, 20):
        inputs.write_compressed_table(folder / "rows.csv.gz", gigabytes)
        done = train(folder, "tabular", f"run_{gigabytes}", "data.path=rows.csv.gz")
        yield Trial(f"train.py refuses a .csv.gz that unpacks to {gigabytes} GB", done, REFUSAL)


CASES = {
    case.__name__: case
    for case in (baseline, wide_rows, long_row, many_classes, unused_sheet, compressed_table)
}


def trials(case: str, folder: Path) -> Iterator[Trial]:
    """A case that cannot be set up gives one failed row."""
    try:
        yield from CASES[case](folder)
    except SetupError as error:
        yield Trial(f"Setting up {case}", error.outcome, "")


def main(*names: str) -> None:
    if unknown := set(names) - set(CASES):
        sys.exit(f"There is no case {min(unknown)}. Choose from: {', '.join(CASES)}.")
    header("Command and input", "Seconds", "CPU seconds", "Peak, GB", "Result")
    failures = []
    for case in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            for trial in trials(case, Path(folder)):
                name, done, reason = trial.name, trial.done, trial.fault
                figures = f"{done.seconds:.1f}", f"{done.cpu_seconds:.1f}", f"{done.gigabytes:.2f}"
                row(name, *figures, f"failed: {reason}" if reason else "passed")
                if reason:
                    failures.append(f"\n{name}: {reason}\n{done.output[-1500:]}")
    if failures:
        sys.exit("".join(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
