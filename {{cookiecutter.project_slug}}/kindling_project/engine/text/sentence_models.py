"""Reads and writes the settings that sentence-transformers keeps beside a transformers model."""

from pathlib import Path
from typing import Any, TypedDict

from transformers import AutoConfig

from ..errors import UserError
from ..files import read_json, write_json

#: Each pooling, with its flag in a pooling config.
POOLINGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
}


class SentenceSettings(TypedDict):
    pooling: str
    query_prompt: str
    passage_prompt: str


def _read(path: Path) -> Any:
    return read_json(path) if path.is_file() else {}


def sentence_length(folder: Path) -> int:
    return _read(folder / "sentence_bert_config.json").get("max_seq_length") or 512


def sentence_settings(folder: Path) -> SentenceSettings:
    """A plain transformers model gets mean pooling and no prompts."""
    pooling = "mean"
    for module in _read(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            pooling = _pooling(_read(folder / module["path"] / "config.json"))
        elif kind not in ("Transformer", "Normalize"):
            raise UserError(f"model.name has a {kind} module, which this task cannot train.")
    config = _read(folder / "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    default = prompts.get(config.get("default_prompt_name")) or ""
    passage = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default)
    query = prompts.get("query") or default
    return {"pooling": pooling, "query_prompt": query, "passage_prompt": passage}


def _pooling(config: dict[str, Any]) -> str:
    flags = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    for name, flag in POOLINGS.items():
        is_chosen = config.get("pooling_mode") in (name, [name]) or flags == [flag]
        if is_chosen and config.get("include_prompt", True):
            return name
    raise UserError(f"model.name must pool all its tokens by one of {', '.join(POOLINGS)}.")


def save_sentence_settings(folder: Path, settings: SentenceSettings, max_length: int) -> None:
    """Makes a folder with a transformers model load as a SentenceTransformer."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    pooling = {flag: name == settings["pooling"] for name, flag in POOLINGS.items()}
    size = AutoConfig.from_pretrained(folder, trust_remote_code=False).hidden_size
    prompts = {"query": settings["query_prompt"], "document": settings["passage_prompt"]}
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling | {"word_embedding_dimension": size})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length})
    general = {"prompts": prompts, "similarity_fn_name": "cosine"}
    write_json(folder / "config_sentence_transformers.json", general)
