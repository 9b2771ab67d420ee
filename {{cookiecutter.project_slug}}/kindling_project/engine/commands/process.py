"""Readies one process: imports and quietens the libraries, and joins the other ranks."""

import atexit
import gc
import importlib.util
import io
import logging
import os
import re
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any

from ..runs import devices
from ..signals import STOP_SIGNALS

#: Lightning's advice on things that this project decides for itself.
#: sync_dist is not needed, as an ordinary module is given all validation rows in every process.
ADVICE = (
    "does not have many workers|smaller than the logging interval|ended before the epoch ended|"
    "sync_dist=True|`srun` command is available|GPU available but not used|LeafSpec|"
    "not supported by the model summary|This DataLoader will create|no `val_dataloader`"
)


#: transformers' messages about things that models/hub.py and the preprocessors check themselves.
CHECKED_HERE = "LOAD REPORT|Token indices sequence length|we will NOT tie them"


def set_up(trainer: dict[str, Any], rank: int, distributed: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # in a locale that lacks a character
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.disable()
    import datasets
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    from .. import memory, ranks
    from .network import join_ranks

    gc.freeze()  # also keeps forked workers from copying the imported objects' pages
    atexit.register(gc.unfreeze)  # or triton reports its objects as leaked
    gc.enable()
    warnings.filterwarnings("ignore", f"(?s).*({ADVICE})")
    for library in ("lightning.pytorch", "lightning.fabric", "timm"):
        logging.getLogger(library).setLevel(logging.WARNING)
    if importlib.util.find_spec("transformers"):
        reporting = importlib.import_module("transformers.utils.logging")
        reporting.get_logger()  # which gives the library's logger its handler
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(lambda record: not re.search(CHECKED_HERE, record.getMessage()))
        reporting.disable_progress_bar()
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    if trainer.get("accelerator") == "cpu":
        memory.keep_freed_memory()
    if "OMP_NUM_THREADS" not in os.environ and not distributed:  # torch ignores a CPU quota
        torch.set_num_threads(min(torch.get_num_threads(), ranks.cores()))
    if not distributed or torch.distributed.is_initialized():  # as in a sweep's later trials
        return
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(ranks.cores())
    device = devices.own_device(trainer)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"
    join_ranks(backend)
    atexit.register(torch.distributed.destroy_process_group)
    ranks.host_group()


def leave_together() -> None:
    """Called by every rank after a stop, so that all of them exit with the status of that stop.

    At the first exit, srun and torchrun send SIGTERM to the other ranks. A rank that died of it
    would change the job's status, and the job would not be requeued.
    """
    from .. import ranks

    if ranks.world_size() == 1:
        return
    for number in STOP_SIGNALS:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, signal.SIG_IGN)
    with suppress(RuntimeError):  # another rank has died since
        ranks.all_sum(0)
