"""Reads sharded checkpoints, whose large tensors are in a folder beside the .ckpt file.

The folder is a checkpoint of torch.distributed.checkpoint, in the safetensors format. It has no
pickle, and is read without a process group.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import UserError

#: The checkpoint's entry that names the folder. It is also the key of a dictionary that stands
#: for one of the folder's tensors.
SHARDS = "__shards__"


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def places(self) -> dict[str, list[tuple[int, int, Path]]]:
        """For each tensor, the first row and the end of each shard, with its file."""
        places: dict[str, list[tuple[int, int, Path]]] = {}
        for path in self.path.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for key, shard in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
                    first = shard["saved_offsets"][0]
                    end = first + file.get_slice(key).get_shape()[0]
                    places.setdefault(key, []).append((first, end, path))
        return places


class SavedTensor:
    """A tensor in a folder of shards. Slicing it by rows reads only those rows."""

    def __init__(self, folder: _Folder, key: str, shape: list[int]) -> None:
        self.folder = folder
        self.key = key
        self.shape = torch.Size(shape)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _step = rows.indices(self.shape[0])
        pieces = []
        try:
            for first, end, path in sorted(self.folder.places.get(self.key, [])):
                if max(first, start) < min(end, stop):
                    with safe_open(path, "pt") as file:
                        shard = file.get_slice(self.key)
                        pieces.append(shard[max(start, first) - first : min(stop, end) - first])
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.folder.path} is damaged ({error}). Copy it again.") from error
        if sum(map(len, pieces)) != stop - start:
            raise UserError(f"{self.folder.path} is absent or lacks files. Copy it again, whole.")
        return torch.cat(pieces) if pieces else torch.empty(0, *self.shape[1:])


def with_saved_tensors(checkpoint: dict[str, Any], path: Path, read: bool) -> dict[str, Any]:
    """Puts a SavedTensor in each sharded tensor's place, or with `read` the tensor itself."""
    folder = _Folder(path.with_name(Path(checkpoint.pop(SHARDS)).name))
    known: dict[str, SavedTensor | Tensor] = {}

    def resolve(value: Any) -> Any:
        if isinstance(value, dict) and SHARDS in value:
            key = value[SHARDS]
            if key not in known:
                saved = SavedTensor(folder, key, value["shape"])
                known[key] = saved[:] if read else saved
            return known[key]
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                value[key] = resolve(value[key])
        return value

    return resolve(checkpoint)
