"""Prepares the data, trains, and scores the best checkpoint: python train.py +experiment=NAME"""

from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def train(config: Config) -> None:
    # Imported here, so that --help and a mistyped key do not wait seconds for torch.
    from kindling_project.engine import ranks
    from kindling_project.engine.files import write_json
    from kindling_project.engine.reports.data import report_data
    from kindling_project.engine.reports.run import report_run
    from kindling_project.engine.runs import build, devices, storage
    from kindling_project.engine.runs.ancestry import earlier_splits, record_lineage
    from kindling_project.engine.runs.claim import claim, find_run
    from kindling_project.engine.runs.saved import open_model
    from kindling_project.engine.terminal import say, say_scores
    from kindling_project.engine.training.fitting import fit
    from kindling_project.engine.training.loggers import log_test_scores
    from kindling_project.engine.training.scoring import score

    build.check(config)
    run = find_run(config)
    data = build.datamodule(config, earlier=earlier_splits(config, run))
    with claim(run, config, data):
        if ranks.on_rank_zero(lambda: run.record["status"]) == "finished":
            say(f"{run.path} is finished already.")
        else:
            ranks.on_rank_zero(lambda: report_data(data, run.path, config["export_splits"]))
            ranks.on_rank_zero(lambda: record_lineage(config, run, data))
            module = open_model(config, run, fit(config, run, data))
            scores = score(config, run, data, module)
            if ranks.rank() == 0:
                write_json(run.path / "metrics.json", scores)
                log_test_scores(config, run, scores)
                report_run(run, data, module.to(devices.own_device(config["trainer"])))
                run.update(status="finished", monitor=storage.load_entry(run.best)["monitor"])
        if ranks.rank() == 0:
            say_scores(run.scores)
            say(f"Report: {run.path / 'report.html'}")


if __name__ == "__main__":
    cli.main(train, "train")
