"""Prepares the data, trains, and tests the best checkpoint: python train.py +experiment=NAME"""

from kindling_project import engine


def train(config: engine.Config) -> None:
    """Runs once for each device. Repeating a command with the same run_dir resumes its run."""
    from lightning import Trainer  # Importing it here lets --help answer without waiting for torch.

    with engine.Run(config) as run:
        # Hydra builds the class that config.datamodule names: see datamodule.py.
        datamodule = engine.build_datamodule(config, run.earlier_splits)
        datamodule.prepare_data()
        datamodule.setup("fit")

        run.begin(datamodule)
        if run.is_finished:
            return

        # Hydra builds config.task, with its model, loss, optimizer and scheduler: see tasks/.
        # The statistics tell it what the data showed, such as the number of classes.
        task = engine.build_task(config, run.stats)
        run.load_initial_weights(task)

        # The arguments are config.trainer, with callbacks for checkpoints and stop signals.
        trainer = Trainer(**run.trainer_arguments(task))
        trainer.fit(task, datamodule=datamodule, ckpt_path=run.last_checkpoint, weights_only=True)

        # The test has its own Trainer, because it needs neither an optimizer nor sharding.
        task = run.load_best_weights(task)
        trainer = Trainer(**run.test_arguments())
        if run.can_test(task):
            trainer.test(task, datamodule=datamodule, verbose=False)

        run.report(task, trainer)


if __name__ == "__main__":
    engine.main(train)
