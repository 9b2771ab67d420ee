"""These tests drive the template's folder in place, through the generated project's harness."""

import shutil
from pathlib import Path

import pytest

from tests import harness  # It sets the environment before any library reads it.

# Exports and adapters import these, which would take seconds in each command.
SLOW_IMPORTS = [
    "networkx",
    "onnxscript.optimizer",
    "onnxruntime",
    "peft",
    "rouge_score.rouge_scorer",
]
SLOW_IMPORTS += ["torch.onnx._internal.exporter._compat", "torch.utils.tensorboard"]
harness.SERVER.set_forkserver_preload(harness.PRELOADED + SLOW_IMPORTS)


@pytest.fixture
def lab(tmp_path):
    """A folder with a researcher's own code in it. probes.py reports what it is given."""
    for name in ("probes.py", "ordinary.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    return tmp_path
