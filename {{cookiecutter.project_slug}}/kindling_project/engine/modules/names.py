"""Turns the names that Lightning code logs under into the names of a run's scores."""

import re

_SPLIT = "(validation|valid|val|eval|test|training|train)"
#: Matches the split in names such as val_loss, train/acc and acc/test.
SPLIT_IN_NAME = re.compile(rf"^{_SPLIT}[/_]|/{_SPLIT}$", re.IGNORECASE)
#: Lightning adds this to a name if there are several loaders.
LOADER_SUFFIX = "/dataloader_idx_"


def score_name(logged: str, loaders: object = None) -> str:
    """Turns val_loss into loss, and a further loader's into 1/loss, or ood/loss if it has a name.

    `loaders` is what the data module's val_dataloader or test_dataloader returned.
    """
    name, _, number = logged.partition(LOADER_SUFFIX)
    return loader_prefix(int(number or 0), loaders) + without_split(name)


def without_split(name: str) -> str:
    return SPLIT_IN_NAME.sub("", name, count=1)


def loader_prefix(number: int, loaders: object) -> str:
    """The first loader is the main one, and its scores have no prefix."""
    if number == 0:
        return ""
    name = list(loaders)[number] if isinstance(loaders, dict) else number
    return f"{without_split(str(name))}/"
