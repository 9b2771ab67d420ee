"""The data module and the tasks behave as a Lightning user expects."""

import lightning
import pytest
import torch
from datasets import DatasetDict
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from kindling_project import engine
from kindling_project.datamodule import DataModule
from kindling_project.tasks.custom import Points
from tests.harness import Command, read_json, start, tiny_overrides, train

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
OWN_DATAMODULE = """
from kindling_project.datamodule import DataModule

class FewerRows(DataModule):
    def __init__(self, pipeline, rows):
        super().__init__(pipeline)
        self.rows = rows

    def setup(self, stage):
        super().setup(stage)
        self.splits["test"] = self.splits["test"].select(range(self.rows))
"""


def set_up(folder, experiment, *overrides):
    settings = (f"data.cache_dir='{folder}'", "data.num_workers=0", *overrides)
    config = engine.compose(experiment, *tiny_overrides(experiment, folder), *settings)
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    return config, datamodule


def test_the_splits_are_a_dataset_dict_that_can_be_printed_and_indexed(tmp_path):
    _, datamodule = set_up(tmp_path, "text_classification")
    splits, prepared = datamodule.splits, datamodule.data.prepared
    assert type(datamodule) is DataModule and isinstance(splits, DatasetDict)
    assert splits.num_rows == {name: prepared.report["rows"][name] for name in splits}
    assert "input_ids" in repr(splits)
    example = splits["test"][1]
    row = prepared.source[example["index"] :][:1].to_pylist()[0]
    assert splits["test"].features["label"].int2str(example["label"]) == row["label"]
    assert example["input_ids"] == prepared.encoder.preprocessor.tokenizer(row["text"]).input_ids
    assert isinstance(datamodule.train_dataloader().sampler, DistributedSampler)


def test_indexing_gives_images_and_a_torch_datasets_items(tmp_path):
    images = set_up(tmp_path, "image_classification")[1].splits["train"]
    assert images[0]["image"].mode == "RGB" and "pixels" not in images[0]
    point, label = set_up(tmp_path, "custom")[1].splits["test"][0]["item"]
    assert point.shape == (2,) and label in (0, 1)


def test_the_loaders_follow_a_filter_and_refuse_a_map(tmp_path):
    _, datamodule = set_up(tmp_path, "tabular")
    train_split = datamodule.splits["train"]
    datamodule.splits["train"] = train_split.filter(lambda row: row["label"] == 0).shuffle()
    labels = torch.cat([batch["label"] for batch in datamodule.train_dataloader()])
    assert labels.tolist() == [0] * list(train_split["label"]).count(0)
    datamodule.splits["train"] = train_split.map(lambda row: {"label": 0})
    with pytest.raises(engine.UserError, match="`encode`"):
        datamodule.train_dataloader()


def test_a_task_works_under_a_plain_trainer_and_data_loader(tmp_path):
    config, datamodule = set_up(tmp_path, "custom")
    task = engine.build_task(config, datamodule.data.stats)
    points = torch.randn(50, 2)
    loader = DataLoader(TensorDataset(points, (points[:, 0] > 0).long()), batch_size=8)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=10, **QUIET)
    trainer.fit(task, loader, loader)
    [scores] = trainer.test(task, loader, verbose=False)
    assert scores["test/rows"] == 50 and scores["test/accuracy"] > 0.9
    [scores] = trainer.test(task, datamodule=datamodule, verbose=False)
    assert scores["test/rows"] == len(datamodule.splits["test"])


def test_the_config_names_the_data_module(tmp_path):
    (tmp_path / "own.py").write_text(OWN_DATAMODULE)
    options = ("datamodule._target_=own.FewerRows", "datamodule.rows=7", "trainer.max_steps=2")
    assert train(tmp_path, "custom", "run", *options)["test/rows"] == 7
    Command(tmp_path, "evaluate", "run_dir=run").succeeds()
    assert read_json(tmp_path / "run/evaluation.json")["test/rows"] == 7
    output = start(tmp_path, "custom", "run", *options, "trainer.max_steps=4", "extend=true")
    assert "Continuing from step 2" in output.succeeds()


def test_setting_up_does_not_pickle_a_torch_dataset(tmp_path, monkeypatch):
    pickled = []
    monkeypatch.setattr(Points, "__getstate__", lambda self: pickled.append(self), raising=False)
    assert len(set_up(tmp_path, "custom")[1].splits["test"][0]["item"]) == 2
    assert not pickled
