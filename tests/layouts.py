"""Trains one config unbroken, and again with stops and on other layouts, for comparing the runs."""

import pytest
import torch

from tests.harness import read_history, read_json, same_weights, start, train, weights

#: These leave nothing of the `custom` experiment but its name.
BLANK = ("~task.compile", "~task.activation_checkpointing", "trainer.max_epochs=3")
OWN_DATA = (*BLANK, "task._target_=ordinary.Plain", "datamodule._target_=ordinary.Data")
STOPPING = "trainer.callbacks.stop._target_=ordinary.Stop"


def assert_exact(folder, experiment, options, stops, layout=(), tolerance=1e-5):
    """Checks a run that is stopped at each of `stops`, and one on `layout`. Gives the scores."""
    scores = train(folder, experiment, "whole", *options)
    for stop in stops:
        command = start(folder, experiment, "parts", *options, STOPPING, STOP=stop)
        assert command.wait() == 143, command.output
    if stops:
        assert train(folder, experiment, "parts", *options) == scores
        assert same_weights(folder / "whole", folder / "parts")
        assert same_weights(folder / "whole", folder / "parts", "best")
        assert read_history(folder / "parts") == read_history(folder / "whole")
    if layout:
        train(folder, experiment, "spread", *options, *layout)
        assert_close(folder / "spread", folder / "whole", tolerance)
    return scores


def assert_close(run, other, tolerance):
    close = {"abs": tolerance, "rel": tolerance}
    scores = read_json(other / "metrics.json")
    assert read_json(run / "metrics.json") == pytest.approx(scores, **close)
    torch.testing.assert_close(weights(run), weights(other), atol=tolerance, rtol=tolerance)
    for ours, theirs in zip(read_history(run), read_history(other), strict=True):
        assert ours == pytest.approx(theirs, **close)
