"""Sets up one process: imports the libraries, silences their noise, and joins the other ranks."""

import atexit
import gc
import importlib.util
import io
import logging
import multiprocessing
import os
import re
import signal
import sys
import warnings
from contextlib import suppress

from ..runs import devices
from ..runs.raw_config import RawConfig
from ..signals import STOP_SIGNALS

#: Lightning's warnings about things that this project decides for itself.
ADVICE = (
    "does not have many workers|smaller than the logging interval|ended before the epoch ended|"
    "`srun` command is available|GPU available but not used|LeafSpec|"
    "not supported by the model summary|This DataLoader will create|no `val_dataloader`"
)


#: transformers' messages about things that hub/loading.py and the preprocessors check themselves.
CHECKED_HERE = "LOAD REPORT|Token indices sequence length|we will NOT tie them"


def set_up(trainer: RawConfig, rank: int, distributed: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a character that we print.
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
        # From Python 3.14 on, each loader worker would otherwise import the libraries again, and
        # could not be given a dataset that holds a lambda or an open file.
        multiprocessing.set_start_method("fork")
    gc.disable()
    import datasets
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    from .. import memory, ranks
    from .network import join_ranks

    # The collector skips frozen objects, so forked workers do not copy the pages of the imports.
    gc.freeze()
    atexit.register(gc.unfreeze)  # Without this, triton reports its objects as leaked.
    gc.enable()
    warnings.filterwarnings("ignore", f"(?s).*({ADVICE})")
    for library in ("lightning.pytorch", "lightning.fabric", "timm"):
        logging.getLogger(library).setLevel(logging.WARNING)
    if importlib.util.find_spec("transformers"):
        reporting = importlib.import_module("transformers.utils.logging")
        reporting.get_logger()  # This call creates the handler of the library's logger.
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(lambda record: not re.search(CHECKED_HERE, record.getMessage()))
        reporting.disable_progress_bar()
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    if trainer.get("strategy") == "fsdp" and distributed:
        memory.return_freed_memory()
    elif trainer.get("accelerator") == "cpu":
        memory.keep_freed_memory()
    if "OMP_NUM_THREADS" not in os.environ and not distributed:  # torch ignores a CPU quota.
        torch.set_num_threads(min(torch.get_num_threads(), ranks.cores()))
    # In a sweep's later trials, the ranks have joined already.
    if not distributed or torch.distributed.is_initialized():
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
    """Waits for all ranks after a stop signal, so that they all exit with that stop's status.

    At the first exit, srun and torchrun send SIGTERM to the other ranks. A rank that died of it
    would change the job's status, and the job would not be requeued.
    """
    from .. import ranks

    if ranks.world_size() == 1:
        return
    for number in STOP_SIGNALS:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, signal.SIG_IGN)
    with suppress(RuntimeError):  # Another rank may have died in the meantime.
        ranks.all_sum(0)
