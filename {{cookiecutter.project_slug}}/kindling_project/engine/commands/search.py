"""A search with Optuna, over ranges in Hydra's grammar. Each trial is a sweep of train.py.

The study is a journal file in the search's folder, so the same command continues it, and a trial
that was interrupted resumes from its checkpoint. Hydra's own plugin needs an Optuna from 2021.
"""

import runpy
import statistics
import sys
from pathlib import Path
from typing import Any

import optuna
from hydra.core.override_parser.overrides_parser import OverridesParser
from optuna.distributions import BaseDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from ..errors import UserError
from ..files import locked
from ..reports.comparison import compare
from ..runs.folder import finished_runs
from ..runs.raw_config import MACHINE_KEYS, REPEATS, ROOT
from ..terminal import say
from . import keys, overrides
from .sweeps import sweep_folder


def search(arguments: list[str]) -> None:
    parsed = [(overrides.parse(argument, multirun=True), argument) for argument in arguments]
    typed = {override.key: override for override, _ in parsed if override}
    trials = typed.pop("trials").value if "trials" in typed else "20"
    ranges = [item for item in typed.values() if len(item.choices) > 1 and item.key not in REPEATS]
    if not ranges or not trials.isdecimal() or "experiment" not in typed:
        raise UserError(
            "Give an experiment, trials=N and ranges, as in 'optimizer.lr=interval(0,0.1)'."
        )
    keys.check("train", list(typed.values()))
    space = {override.key: _distribution(override) for override in ranges}
    set_by_search = (*space, "trials", "run_dir")
    fixed = [text for override, text in parsed if not override or override.key not in set_by_search]
    # The definition identifies the search, so that a different one cannot continue in its folder.
    definition = [
        overrides.without_secrets(str(override))
        for key, override in typed.items()
        if key not in (*MACHINE_KEYS, "run_dir")
    ]
    folder = sweep_folder(list(typed.values()), "search")
    with locked(folder / ".search.lock", f"Another search is running in {folder}."):
        _run_trials(_open_study(folder, sorted(definition)), space, fixed, folder, int(trials))
    compare(folder)


def _open_study(folder: Path, definition: list[str]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    journal = str(folder / "search.log")
    lock = JournalFileOpenLock(journal)  # The default lock is a symlink, which Windows refuses.
    storage = JournalStorage(JournalFileBackend(journal, lock))
    study = optuna.create_study(storage=storage, study_name="search", load_if_exists=True)
    stored = set(map(overrides.without_secrets, study.user_attrs.get("definition", definition)))
    if changed := sorted(stored ^ {*definition}):
        raise UserError(f"{folder} holds another search ({changed}). Choose another run_dir.")
    study.set_user_attr("definition", definition)
    return study


def _run_trials(
    study: optuna.Study,
    space: dict[str, BaseDistribution],
    fixed: list[str],
    folder: Path,
    count: int,
) -> None:
    while True:
        interrupted = study.get_trials(states=[TrialState.RUNNING])
        if not interrupted and len(study.trials) >= count:
            return
        # The seed is the trial's number, so a resumed search draws what an unbroken one would.
        study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
        trial = interrupted[0] if interrupted else study.ask(space)
        chosen = [f"{key}={value}" for key, value in trial.params.items()]
        say(f"Trial {trial.number + 1} of {count}: {' '.join(chosen)}")
        trial_folder = folder / f"trial-{trial.number + 1:03}"
        arguments = [*fixed, *chosen, f"run_dir={overrides.quoted(str(trial_folder))}"]
        if len(chosen) == len(space) and _train(arguments):
            study.tell(trial.number, _objective(trial_folder))
        elif trial.number >= 2 and not study.get_trials(states=[TrialState.COMPLETE]):
            raise UserError("The first three trials failed. Fix the errors that they report.")
        else:
            study.tell(trial.number, state=TrialState.FAIL)


def _objective(folder: Path) -> float:
    """Returns a trial's mean validation score, negated if higher is better: the study minimises."""
    runs, _ = finished_runs(folder)
    monitor = runs[0].record["monitor"]
    if not monitor:
        raise UserError("A search needs a validation split to score its trials.")
    score = statistics.mean(run.scores[f"validation/{monitor['name']}"] for run in runs)
    return score if monitor["mode"] == "min" else -score


def _train(arguments: list[str]) -> bool:
    """Runs train.py as a sweep, and returns whether it succeeded."""
    sys.argv = [str(ROOT / "train.py"), "--multirun", *arguments]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int) and end.code > 128:  # A signal stops the search as well.
            raise
        print(end.code, file=sys.stderr)
        return False
    return True


def _distribution(override: overrides.Override) -> BaseDistribution:
    parsed = OverridesParser.create().parse_override(f"key={override.value}")
    kinds = optuna.distributions
    if not parsed.is_interval_sweep():
        return kinds.CategoricalDistribution(override.choices)
    interval: Any = parsed.value()
    is_integer = isinstance(interval.start, int) and isinstance(interval.end, int)
    try:
        kind = kinds.IntDistribution if is_integer else kinds.FloatDistribution
        return kind(interval.start, interval.end, log="log" in interval.tags)
    except ValueError as error:
        raise UserError(f"{override.key}={override.value}: {error}") from error
