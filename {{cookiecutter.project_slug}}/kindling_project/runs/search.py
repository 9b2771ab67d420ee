"""A search with Optuna, over ranges in Hydra's grammar. Each trial is a sweep of train.py.

The study is a journal file in the search's folder, so the same command continues it, and a trial
that was cut off continues from its checkpoint. Hydra's own plugin needs an Optuna from 2021.
"""

import runpy
import statistics
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.core.override_parser.overrides_parser import OverridesParser

from ..errors import UserError
from ..files import writing
from ..reports.comparison import REPEATS, compare, finished_runs
from . import cli, keys, overrides
from .launch import MACHINE_KEYS


def search(arguments: list[str]) -> None:
    try:
        import optuna
        from optuna.storages.journal import JournalFileBackend
    except ImportError as error:
        raise UserError("A search needs Optuna: pip install -e '.[search]'") from error

    parsed = [(overrides.parse(argument, cli.CONFIGS, True), argument) for argument in arguments]
    typed = {override.key: override for override, _ in parsed if override}
    trials = typed.pop("trials").value if "trials" in typed else "20"
    space = {
        k: _distribution(o, optuna)
        for k, o in typed.items()
        if len(o.choices) > 1 and k not in REPEATS
    }
    if not space or not trials.isdecimal():
        raise UserError("A search takes trials=N and ranges, as in 'optimizer.lr=interval(0,0.1)'.")
    cli.check("train", list(typed.values()))
    fixed = [text for o, text in parsed if not o or o.key not in (*space, "trials", "run_dir")]
    folder = Path(cli.sweep_folder(list(typed.values()), "search"))
    definition = sorted(
        str(o) for k, o in typed.items() if not keys.within(k, (*MACHINE_KEYS, "run_dir"))
    )
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".search.lock", timeout=7):
            journal = JournalFileBackend(str(folder / "search.log"))
            storage = optuna.storages.JournalStorage(journal)
            study = optuna.create_study(storage=storage, study_name="search", load_if_exists=True)
            if study.user_attrs.get("definition", definition) != definition:
                changed = sorted({*study.user_attrs["definition"]} ^ {*definition})
                raise UserError(
                    f"{folder} holds another search ({changed}). Choose another run_dir."
                )
            study.set_user_attr("definition", definition)
            _run_trials(study, space, fixed, folder, int(trials), optuna)
    except Timeout:
        raise UserError(f"Another search is running in {folder}.") from None
    compare(folder)


def _run_trials(
    study: Any, space: dict[str, Any], fixed: list[str], folder: Path, count: int, optuna: Any
) -> None:
    """The study minimises, so a score that should rise goes in with a minus."""
    states = optuna.trial.TrialState
    while (cut_off := study.get_trials(states=[states.RUNNING])) or len(study.trials) < count:
        # Seeded by the trial, so that a search that was stopped draws what an unbroken one would.
        study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
        trial = cut_off[0] if cut_off else study.ask(space)
        chosen = [f"{key}={value}" for key, value in trial.params.items()]
        print(f"Trial {trial.number + 1} of {count}: {' '.join(chosen)}", flush=True)
        own = folder / f"trial-{trial.number + 1:03}"
        if len(chosen) == len(space) and _train(
            [*fixed, *chosen, f"run_dir={overrides.quoted(str(own))}"]
        ):
            runs = finished_runs(own)[0]
            if not (monitor := runs[0].record["monitor"]):
                raise UserError("A search needs a validation split to score its trials.")
            score = statistics.mean(run.scores[f"validation/{monitor['name']}"] for run in runs)
            study.tell(trial.number, score if monitor["mode"] == "min" else -score)
        elif trial.number >= 2 and not study.get_trials(states=[states.COMPLETE]):
            raise UserError("The first three trials failed. Put right what they report.")
        else:
            study.tell(trial.number, state=states.FAIL)


def _train(arguments: list[str]) -> bool:
    sys.argv = [str(cli.ROOT / "train.py"), "--multirun", *arguments]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int) and end.code > 128:  # a signal stops the search as well
            raise
        print(end.code, file=sys.stderr)
        return False
    return True


def _distribution(override: overrides.Override, optuna: Any) -> Any:
    parsed: Any = OverridesParser.create().parse_override(f"key={override.value}")
    kinds = optuna.distributions
    if not parsed.is_interval_sweep():
        return kinds.CategoricalDistribution(override.choices)
    interval = parsed.value()
    whole = isinstance(interval.start, int) and isinstance(interval.end, int)
    try:
        kind = kinds.IntDistribution if whole else kinds.FloatDistribution
        return kind(interval.start, interval.end, log="log" in interval.tags)
    except ValueError as error:
        raise UserError(f"{override.key}={override.value}: {error}") from error
