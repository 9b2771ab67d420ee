"""These tests drive the template's folder in place, through the generated project's harness."""

import shutil
from pathlib import Path

import pytest

from tests import harness  # noqa: F401  (it sets the environment before any library reads it)


@pytest.fixture
def lab(tmp_path):
    """A folder with `probes.py` in it: a researcher's own code, which reports what it is given."""
    shutil.copy(Path(__file__).with_name("probes.py"), tmp_path)
    return tmp_path
