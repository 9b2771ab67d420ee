"""Makes the GPU benchmark's inputs: real architectures with random weights, and synthetic data."""

import json
import os
from multiprocessing.pool import ThreadPool
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import timm
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
WORDS = np.array([f"w{number}" for number in range(5000)])
#: The shape of Llama 3.2 1B.
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TOY |= {"num_attention_heads": 2, "vocab_size": len(WORDS) + len(SPECIAL)}
CLASSES = 77


def make(name: str, folder: Path, toy: bool) -> None:
    """Writes the model or the data set of that name into `folder`."""
    path, generator = folder / name, np.random.default_rng(0)
    path.mkdir()

    def texts(lengths: np.ndarray) -> list[str]:
        return [" ".join(generator.choice(WORDS, max(1, int(length)))) for length in lengths]

    def around(median: float, spread: float, rows: int) -> np.ndarray:
        return generator.lognormal(np.log(median), spread, min(rows, 400) if toy else rows)

    if name in ("bert", "llama"):
        _language_model(name, path, toy)
    elif name in ("short", "long", "unlabelled"):
        sizes = {"rows": 100_000} if name == "unlabelled" else {"train": 10_003, "test": 3_080}
        for split, rows in sizes.items():
            lengths = around(
                12, 0.55, rows
            )  # With [CLS] and [SEP], this is Banking77's mean of 16.
            if name == "long" and not toy:
                lengths = generator.integers(98, 511, rows // 2)
            labels = [f"class{n % (3 if toy else CLASSES)}" for n in range(len(lengths))]
            frame = pd.DataFrame({"text": texts(lengths), "label": labels})
            frame.to_csv(path / f"{split}.csv", index=False)
    elif name == "problems":  # These are about the lengths of GSM8K's questions and answers.
        columns = {
            "prompt": texts(around(56, 0.35, 4200)),
            "response": texts(around(110, 0.45, 4200)),
        }
        pd.DataFrame(columns).to_json(path / "rows.jsonl", orient="records", lines=True)
    elif name == "documents":
        frame = pd.DataFrame({"text": texts(np.full(200, 30 if toy else 2047))})
        frame.to_json(path / "rows.jsonl", orient="records", lines=True)
    elif name == "table":
        rows = 4000 if toy else 160_000
        numbers = {f"number{n}": generator.normal(size=rows).round(3) for n in range(6)}
        kinds = {f"kind{n}": generator.choice(WORDS[:12], rows) for n in range(8)}
        frame = pd.DataFrame(numbers | kinds | {"label": generator.choice(["yes", "no"], rows)})
        frame.to_csv(path / "rows.csv", index=False)
    elif name == "photos":
        _photos(path, 80 if toy else 22_000)
    else:
        _image_model("test_convnext" if toy else name, path)


def _language_model(name: str, path: Path, toy: bool) -> None:
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *WORDS.tolist()])}
    core = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if name == "bert":
        core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        model = transformers.BertModel(transformers.BertConfig(**TOY if toy else {}))
    else:
        tokens = {"pad_token_id": 0, "eos_token_id": 3, "tie_word_embeddings": True}
        config = transformers.LlamaConfig(**TOY if toy else LLAMA, **tokens)
        with torch.device("cpu" if toy else "cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", eos_token="[SEP]"
    ).save_pretrained(path)


def _image_model(architecture: str, path: Path) -> None:
    network = timm.create_model(architecture)
    save_file(network.state_dict(), path / "model.safetensors")
    side = 32 if architecture == "test_convnext" else 224
    settings = network.pretrained_cfg | {"input_size": [3, side, side], "crop_pct": 0.875}
    settings = {key: value for key, value in settings.items() if not key.startswith("test_")}
    config = {"architecture": architecture, "num_classes": 1000, "pretrained_cfg": settings}
    (path / "config.json").write_text(json.dumps(config))


def _photos(path: Path, count: int) -> None:
    """Writes JPEG files of 500 by 375 pixels and about 90 KB, as ImageNet's are."""
    grain = np.random.default_rng(0).integers(0, 24, (375, 500, 3), np.uint8)

    def write(number: int) -> None:
        blotches = np.random.default_rng(number).integers(0, 230, (9, 12, 3), np.uint8)
        pixels = cv2.add(cv2.resize(blotches, (500, 375)), grain)
        cv2.imwrite(str(path / f"class{number % 10}/{number}.jpg"), pixels)

    for number in range(10):
        (path / f"class{number}").mkdir()
    cv2.setNumThreads(0)
    with ThreadPool(os.cpu_count()) as pool:
        pool.map(write, range(count), 50)
