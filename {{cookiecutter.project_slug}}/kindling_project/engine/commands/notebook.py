"""Trains from Python, as in a notebook."""

import copy
from dataclasses import asdict

from ..errors import UserError
from ..runs import devices, naming
from ..runs.config import Config
from ..runs.raw_config import ROOT, RawConfig
from ..runs.trained import TrainedModel
from . import launch, process


def train(config: Config) -> TrainedModel:
    """Runs train.py's function on a config from `compose`, and returns the best checkpoint's model.

    One device trains in this process, so errors can be debugged, and the config may name a class
    of the notebook as __main__.NAME. Several devices train in new processes.
    """
    raw: RawConfig = copy.deepcopy(config.raw) | {"origin": asdict(config.origin)}
    raw["run_dir"] = naming.run_dir(config)
    job = launch.Job(str(ROOT / "train.py"), "train", config_name="train", on_devices=True)
    count = devices.settle(raw["trainer"], launched=False)
    if count == 1:
        process.set_up(raw["trainer"], rank=0, distributed=False)
        job.call(raw)
    # This process may have used torch's threads already, after which a fork can hang.
    elif status := launch.supervise(job, raw, count, may_fork=False):
        raise UserError(f"Training ended with status {status}. Its message is above.")
    accelerator = raw["trainer"]["accelerator"]
    chosen = raw["trainer"]["devices"]
    trainer = {"accelerator": accelerator, "devices": chosen if isinstance(chosen, list) else 1}
    return TrainedModel(raw["run_dir"], trainer | {"num_nodes": 1})
