"""Finds where a job's rows come from, without reading them yet."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from ..errors import UserError
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.request import make_request
from ..preprocessing.rows import Stats
from ..preprocessing.torch_dataset import TorchRows, is_torch_dataset
from ..secrets import hide
from ..seeding import seed_globals
from ..settings import DataSettings
from ..sources.base import Part, Request
from ..sources.lanes import Lanes
from ..sources.locate import find_parts
from ..sources.pairing import find_pairs

#: `data.dataset`. It returns a Hugging Face or torch Dataset, a generator, or a mapping of those.
MakeDataset = Callable[..., object]
#: The name of each further validation split starts with this.
EXTRA_PREFIX = "validation_"


@dataclass(frozen=True)
class Source:
    parts: list[Part]
    request: Request
    preprocessor: Preprocessor
    settings: DataSettings
    #: Sentences for the data report, such as which files were passed over.
    notes: list[str]
    #: The further splits of a mapping of torch Datasets, such as validation_ood.
    extra_splits: tuple[str, ...] = ()
    #: Questions about the files' splits, which a new run must have answered.
    doubts: tuple[str, ...] = ()
    #: How a stream's training parts are read in parallel. None means that rank 0 reads them.
    lanes: Lanes | None = None

    @property
    def files(self) -> list[Path]:
        """The tables and other single files that are read. No command may overwrite them."""
        settings = self.settings
        names: list[object] = [part.name for part in self.parts]
        paths = settings.path, settings.validation_path, settings.test_path, settings.corrections
        for setting in paths:
            names += setting if isinstance(setting, list) else [setting]
        names += settings.extra_validation.values()
        names += [settings.pair.path, settings.label_names]
        expanded = {os.path.expanduser(name) for name in names if isinstance(name, str)}
        return sorted({Path(path).resolve() for path in expanded if os.path.isfile(path)})


def find_source(
    settings: DataSettings,
    preprocessor: Preprocessor | None,
    make_dataset: MakeDataset | None,
    stats: Stats | None = None,
    predicting: bool = False,
    for_lane: bool = False,
) -> Source:
    """Finds the data. With a trained model's `stats`, it asks for the columns of that model."""
    dataset = _call(make_dataset, settings, training=False) if make_dataset else None
    if make_dataset and is_torch_dataset(dataset):
        augmented = dataset
        if _takes(make_dataset, "training"):
            augmented = _call(make_dataset, settings, training=True)
        extra = _extra_splits(dataset)
        rows = TorchRows(_without(dataset, extra), _without(augmented, extra), settings)
        return Source(*rows.source(), rows, settings, [], extra)
    if preprocessor is None:
        raise UserError("The experiment needs a preprocessor, or a torch Dataset as data.dataset.")
    request = make_request(preprocessor, settings, stats, predicting)
    request = replace(request, for_lane=for_lane)
    find = find_pairs if settings.pair.path else find_parts
    parts, notes, doubts = find(settings, request, dataset)
    notes = list(map(hide, notes))
    return Source(parts, request, preprocessor, settings, notes, doubts=tuple(doubts))


def _extra_splits(dataset: object) -> tuple[str, ...]:
    names = dataset if isinstance(dataset, Mapping) else ()
    return tuple(name for name in names if str(name).startswith(EXTRA_PREFIX))


def _without(dataset: object, names: tuple[str, ...]) -> object:
    if not isinstance(dataset, Mapping):
        return dataset
    return {name: split for name, split in dataset.items() if name not in names}


def one_split(make: MakeDataset, settings: DataSettings, name: str) -> object:
    """Returns one of the splits of `data.dataset`."""
    return cast(Mapping[str, object], _call(make, settings, training=False))[name]


def _takes(function: MakeDataset, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def _call(make: MakeDataset, settings: DataSettings, training: bool) -> object:
    """Calls `data.dataset`, once for each split if the splits have paths of their own."""
    seed_globals(settings.split.seed)  # A dataset that is drawn at random is the same on all ranks.
    if _takes(make, "training"):
        make = partial(make, training=training)
    dataset = make()
    paths = {"validation": settings.validation_path, "test": settings.test_path}
    if any(paths.values()) and is_torch_dataset(dataset):
        if isinstance(dataset, Mapping) or not _takes(make, "path"):
            raise UserError("data.dataset needs a `path` argument to read splits from files.")
        return {"train": dataset} | {name: make(path=path) for name, path in paths.items() if path}
    if isinstance(dataset, Iterator):  # A generator must be made again for each pass.
        return make
    return dict(dataset) if isinstance(dataset, Mapping) else dataset
