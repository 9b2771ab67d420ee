"""Which code a run's config may name. A run's folder may come from someone else.

Allowed are this project's tasks and models, torch's layers and transforms, and the user's own
modules: those that are neither installed nor inside the run.
"""

import importlib.util
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_object

from ..errors import UserError
from .config import PACKAGE, Config
from .folder import RunFolder

OWN = tuple(f"{PACKAGE.name}.{part}." for part in ("tasks", "models", "data.digits"))
LAYERS = ("torch.nn.", "torchvision.transforms.")


def check_code(config: Config, run: RunFolder) -> None:
    for name in _code_named(config):
        if not _is_allowed(name, run):
            raise UserError(
                f"{run.path}/config.yaml would run {name}, which is not on the allow-list. If you "
                f"trust it, add its prefix to OWN in {PACKAGE.name}/runs/allow_list.py."
            )


def _code_named(value: Any) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from _code_named(item)
        elif key in ("_target_", "map") and item:
            yield str(item).replace(":", ".")


def _is_allowed(name: str, run: RunFolder) -> bool:
    top = name.partition(".")[0]
    own = (*OWN, f"{top}.") if _is_users_module(top, run) else OWN
    if not f"{name}.".startswith(own + LAYERS):
        return False
    try:
        target = get_object(name)
    except ImportError as error:
        raise UserError(f"{run.path} needs {name}, which this project lacks.") from error
    # Where it is defined counts, not what it was reached through.
    home = f"{getattr(target, '__module__', '')}."
    is_layer = isinstance(target, type) and issubclass(target, torch.nn.Module)
    return home.startswith(own) or (is_layer and home.startswith(LAYERS))


def _is_users_module(name: str, run: RunFolder) -> bool:
    if name == PACKAGE.name or not (
        name.isidentifier() and (spec := importlib.util.find_spec(name))
    ):
        return False
    places = map(Path, [spec.origin or "", *(spec.submodule_search_locations or ())])
    on_disk = [place for place in places if place.is_absolute()]
    foreign = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    foreign += [*site.getsitepackages(), site.getusersitepackages(), str(run.path.absolute())]
    return bool(on_disk) and not any(p.is_relative_to(f) for p in on_disk for f in foreign)
