"""Scores a run on its test split or other data: python evaluate.py run_dir=DIR [data.path=...]"""

from kindling_project.runs import cli


def evaluate(overrides: cli.Config) -> None:
    from kindling_project import ranks
    from kindling_project.files import write_json
    from kindling_project.reports.terminal import say_data, say_scores
    from kindling_project.runs import build, fitting
    from kindling_project.runs.folder import RunFolder
    from kindling_project.runs.saved import open_config

    run, other_data = RunFolder(overrides["run_dir"]), "path" in overrides["data"]
    config = open_config(run, overrides)
    data = build.datamodule(config, run.stats if other_data else None, test_only=other_data)
    if other_data:
        say_data(data.prepared.report | {"notes": data.notes})
    else:
        run.check_data(data.fingerprint, data.prepared.stats)
    scores = fitting.score(config, run, data, fitting.best(config, run))
    if other_data:
        scores = {name: value for name, value in scores.items() if name.startswith("test/")}
    say_scores(scores)
    ranks.once(lambda: write_json(run.path / "evaluation.json", scores))


if __name__ == "__main__":
    cli.main(evaluate, "evaluate")
