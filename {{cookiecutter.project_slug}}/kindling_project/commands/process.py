"""Readies one process: imports and quietens the libraries, and joins the other ranks."""

import atexit
import datetime
import gc
import importlib.util
import io
import logging
import os
import sys
import warnings
from typing import Any

from ..runs import devices

#: Lightning's advice on things that this project decides for itself.
ADVICE = (
    "does not have many workers|smaller than the logging interval|ended before the epoch ended|"
    "sync_dist=True|`srun` command is available|GPU available but not used|LeafSpec|"
    "not supported by the model summary|This DataLoader will create|no `val_dataloader`|"
    "in eval mode at the start"
)


def set_up(trainer: dict[str, Any], rank: int, distributed: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # in a locale that lacks a character
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.disable()
    import datasets
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    from .. import memory, ranks

    gc.freeze()  # also keeps forked workers from copying the imported objects' pages
    atexit.register(gc.unfreeze)  # or triton reports its objects as leaked
    gc.enable()
    warnings.filterwarnings("ignore", f"(?s).*({ADVICE})")
    for library in ("lightning.pytorch", "lightning.fabric", "timm"):
        logging.getLogger(library).setLevel(logging.WARNING)
    if importlib.util.find_spec("transformers"):
        reporting = importlib.import_module("transformers.utils.logging")
        reporting.set_verbosity_error()
        reporting.disable_progress_bar()
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    if trainer.get("accelerator") == "cpu":
        memory.keep_freed_memory()
    if not distributed or torch.distributed.is_initialized():  # as in a sweep's later trials
        return
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(ranks.cores())
    device = devices.own_device(trainer)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"
    torch.distributed.init_process_group(backend, timeout=datetime.timedelta(hours=1))
    atexit.register(torch.distributed.destroy_process_group)
    ranks.host_group()
