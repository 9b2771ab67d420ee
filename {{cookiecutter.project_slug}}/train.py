"""Prepares the data, trains, and scores the best checkpoint: python train.py +experiment=NAME"""

from kindling_project.runs import cli


def train(config: cli.Config) -> None:
    # Imported here, so that --help and a mistyped key do not wait ten seconds for torch.
    from kindling_project import ranks
    from kindling_project.files import read_json, write_json
    from kindling_project.reports.data import report_data
    from kindling_project.reports.run import report_run
    from kindling_project.reports.terminal import say, say_scores
    from kindling_project.runs import build, devices, fitting
    from kindling_project.runs.folder import RunFolder

    build.check(config)
    data = build.datamodule(config)
    with RunFolder.hold(config, data.fingerprint) as run:
        if ranks.once(lambda: run.record["status"]) == "finished":
            say(f"{run.path} is finished already.")
        else:
            ranks.once(lambda: report_data(data, run.path))
            module = fitting.best(config, run, fitting.fit(config, run, data))
            scores = fitting.score(config, run, data, module)
            if ranks.rank() == 0:
                write_json(run.path / "metrics.json", scores)
                fitting.log_test_scores(config, run, scores)
                report_run(run.path, data, module.to(devices.own_device(config["trainer"])))
                run.update(status="finished", monitor=run.entry["monitor"])
        if ranks.rank() == 0:
            say_scores(read_json(run.path / "metrics.json"))
            say(f"Report: {run.path / 'report.html'}")


if __name__ == "__main__":
    cli.main(train, "train")
