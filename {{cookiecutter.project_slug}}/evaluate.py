"""Scores a run on its test split or other data: python evaluate.py run_dir=DIR [data.path=...]"""

from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def evaluate(overrides: Config) -> None:
    from kindling_project.engine import ranks
    from kindling_project.engine.files import write_json
    from kindling_project.engine.runs import build, storage
    from kindling_project.engine.runs.folder import RunFolder
    from kindling_project.engine.runs.saved import open_config, open_data, open_model
    from kindling_project.engine.terminal import say, say_data, say_scores, say_truncated
    from kindling_project.engine.training.scoring import count_trained_rows, describe_scored, score

    run = RunFolder(overrides["run_dir"])
    config = open_config(run, overrides)
    if other_data := "path" in overrides["data"]:
        data = build.datamodule(config, storage.load_entry(run.best)["stats"], test_only=True)
        say_data(data.prepared.report | {"notes": data.notes})
    else:
        data = open_data(config, run)
    scores = score(config, run, data, open_model(config, run))
    if other_data:
        scores = {name: value for name, value in scores.items() if name.startswith("test/")}
    scored = describe_scored(run, overrides, data)
    if other_data and (trained := count_trained_rows(run, data)):
        scored["data/trained_rows"] = trained
        say(f"Warning: the model was trained on {trained:,} of these rows, which flatters it.")
    say_truncated(scored["data/truncated_rows"])
    say_scores(scores)
    ranks.on_rank_zero(lambda: write_json(run.path / "evaluation.json", scores | scored))


if __name__ == "__main__":
    cli.main(evaluate, "evaluate")
