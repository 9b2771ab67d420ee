"""Turns `model.name` into a local folder, so that nothing after it needs the network."""

import importlib.util
import shutil
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import xxhash
from huggingface_hub import HfApi, snapshot_download

from .errors import UserError
from .files import read_json
from .fingerprints import file_state

#: Each key that names a pretrained model, with the run's subfolder for that model's description.
FOLDER_KEYS = {"name": "model", "image_name": "image_model"}
DESCRIPTION_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".codes", ".spm")
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(name: str, revision: str | None = None) -> Path:
    """Returns `name` if it is a folder, or else the Hub model's local copy, downloading it once."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise UserError(f"model.name: {folder} has no config.json, so it is not a model.")
        return folder
    repository = _hub_id(name)
    patterns = [f"*{suffix}" for suffix in DESCRIPTION_SUFFIXES]
    download = partial(snapshot_download, repository, revision=revision)
    with suppress(OSError, ValueError):
        folder = Path(download(local_files_only=True, allow_patterns=patterns))
        if has_weights(folder):
            return folder
    try:
        files = [Path(file) for file in HfApi().list_repo_files(repository, revision=revision)]
        weights = [pattern for pattern in WEIGHT_PATTERNS if any(f.match(pattern) for f in files)]
        # The weights come last, so that a download with all of them is known to be complete.
        download(allow_patterns=patterns)
        return Path(download(allow_patterns=patterns + weights[:1]))
    except Exception as error:  # The Hub client's network failures have no common base class.
        raise UserError(
            f"model.name: {name!r} is not a folder, and could not be fetched from the Hugging Face "
            f"Hub ({str(error).strip().splitlines()[0]}). Check the name. For a machine with no "
            "network, run prepare.py on one that has it and shares this one's HF_HOME."
        ) from error


def _hub_id(name: str) -> str:
    """Returns the model's Hub id. A short timm name, such as resnet18, is looked up in timm."""
    if "/" not in name and importlib.util.find_spec("timm"):
        timm = importlib.import_module("timm")
        if timm.is_model(name):
            return f"timm/{name}" if "." in name else timm.get_pretrained_cfg(name).hf_hub_id
    return name


def has_weights(folder: Path) -> bool:
    """Says whether the folder has a single weights file, or every shard that its index lists."""
    for pattern in WEIGHT_PATTERNS:
        files = {file.name for file in folder.glob(pattern) if file.exists()}
        index = folder / f"{pattern.replace('*', '')}.index.json"
        if any("-of-" not in name for name in files):
            return True
        if files and index.exists() and set(read_json(index)["weight_map"].values()) <= files:
            return True
    return False


def weights_digest(folder: Path) -> str:
    """Returns a hash of the contents of a model's weight files."""
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_PATTERNS)), [])
    return _digest_of(tuple(files), file_state(files))


@cache
def _digest_of(files: tuple[Path, ...], state: str) -> str:
    hashed = xxhash.xxh3_128()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                hashed.update(block)
    return hashed.hexdigest()


def describe_base(name: str) -> dict[str, str | None]:
    """Returns what a LoRA run records of its base model, in order to find it again."""
    folder = model_folder(name)
    is_local = Path(name).expanduser().is_dir()
    return {
        "name": str(folder.absolute()) if is_local else name,
        "revision": None if is_local else folder.name,
        "digest": weights_digest(folder),
    }


def description_files(folder: Path) -> list[Path]:
    """Returns the config, tokenizer and processor files: all of the model except its weights."""
    return sorted(file for file in folder.iterdir() if file.suffix in DESCRIPTION_SUFFIXES)


def copy_description(folder: Path, target: Path) -> None:
    """Replaces the description files in `target`. A leftover chat template would still be used."""
    if folder.resolve() == target.resolve():
        return
    target.mkdir(exist_ok=True)
    for file in description_files(target):
        file.unlink()
    for file in description_files(folder):
        shutil.copyfile(file, target / file.name)
    for file in folder.glob("*_Pooling/config.json"):  # sentence-transformers keeps it apart.
        (target / file.parent.name).mkdir(exist_ok=True)
        shutil.copyfile(file, target / file.parent.name / file.name)
