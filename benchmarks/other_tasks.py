"""Segmentation, embeddings and speech beside their usual libraries: other_tasks.py DATA [SET ...]

All sides run as whole commands, with the same pretrained model and Kindling's splits.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import header, python, row, script
from training import printed

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"


def split(name: str) -> pd.DataFrame:
    return pd.read_json(f"run/splits/{name}.jsonl", lines=True, dtype=False)


def unet(_: str) -> float:
    """Trains segmentation-models-pytorch's U-Net until its validation mIoU is 0.90."""
    import cv2
    import segmentation_models_pytorch as smp
    import torch

    def load(name: str) -> tuple[torch.Tensor, torch.Tensor]:
        rows, size = split(name), (128, 128)
        images = [cv2.resize(cv2.imread(path)[..., ::-1], size) for path in rows["image"]]
        nearest = cv2.INTER_NEAREST_EXACT
        masks = [
            cv2.resize(cv2.imread(path, 0), size, interpolation=nearest) for path in rows["mask"]
        ]
        pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2)
        return (pixels / 255 - 0.45) / 0.225, torch.tensor(np.stack(masks) // 127).long()

    @torch.no_grad()
    def miou(images: torch.Tensor, masks: torch.Tensor) -> float:
        counts = smp.metrics.get_stats(
            model.eval()(images).argmax(1), masks, "multiclass", num_classes=3
        )
        return float(smp.metrics.iou_score(*counts, reduction="macro"))

    torch.manual_seed(0)
    (images, masks), validation, test = map(load, ("train", "validation", "test"))
    model, dice = smp.Unet("tu-resnet18", classes=3), smp.losses.DiceLoss("multiclass")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _epoch in range(30):
        for rows in torch.randperm(len(images)).split(8):
            axes = [-1] if torch.rand(()) < 0.5 else []
            logits, truth = model.train()(images[rows].flip(axes)), masks[rows].flip(axes)
            (torch.nn.functional.cross_entropy(logits, truth) + dice(logits, truth)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if miou(*validation) >= 0.9:
            break
    return miou(*test)


def embedder(settings: str) -> float:
    """Trains for one epoch. Tuned, it has Kindling's batch size, rate and lack of duplicates."""
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers import losses
    from sklearn.metrics import ndcg_score

    train, test = split("train"), split("test")
    if has_labels := "label" in train:
        partners = train.groupby("label")["text"].transform(np.random.default_rng(0).permutation)
        train = pd.DataFrame({"query": train["text"], "passage": partners})
    model = library.SentenceTransformer(EMBEDDER)
    options: dict[str, Any] = {"num_train_epochs": 1, "report_to": "none"}
    if settings == "tuned":
        options |= {"per_device_train_batch_size": 32, "learning_rate": 1e-4}
        options |= {"batch_sampler": "no_duplicates", "warmup_steps": 0.06}
    library.SentenceTransformerTrainer(
        model,
        library.SentenceTransformerTrainingArguments("peer", **options),
        Dataset.from_pandas(train[["query", "passage"]]),
        loss=losses.MultipleNegativesRankingLoss(model),
    ).train()
    if has_labels:
        scores = model.similarity(*[model.encode(test["text"].tolist())] * 2).numpy()
        relevant = test["label"].to_numpy()[:, None] == test["label"].to_numpy()
        np.fill_diagonal(scores, -1)
        np.fill_diagonal(relevant, False)
    else:
        passages = np.array(test["passage"].unique(), object)
        scores = model.encode(test["query"].tolist()) @ model.encode(passages.tolist()).T
        relevant = test["passage"].to_numpy()[:, None] == passages
    return float(ndcg_score(relevant[relevant.any(1)], scores[relevant.any(1)], k=10))


def whisper(_: str) -> float:
    """Does what transformers' speech example does, with Kindling's batch size, rate and epochs."""
    import jiwer
    import soundfile
    import transformers

    from kindling_project.engine import hub
    from kindling_project.tasks.speech_recognition import plain_words

    processor = transformers.AutoProcessor.from_pretrained(
        WHISPER, language="en", task="transcribe"
    )
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    model.generation_config.language, model.generation_config.task = "en", "transcribe"
    model.generation_config.forced_decoder_ids = None

    def load(name: str) -> list[dict[str, Any]]:
        rows = split(name)
        waves = [soundfile.read(path)[0] for path in rows["audio"]]
        features = processor.feature_extractor(waves, sampling_rate=16000)["input_features"]
        labels = processor.tokenizer(rows["text"].tolist())["input_ids"]
        return [
            {"input_features": f, "labels": own[1:]}
            for f, own in zip(features, labels, strict=True)
        ]

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        longest = max(len(own["labels"]) for own in rows)
        padded = [
            own | {"labels": own["labels"] + [-100] * (longest - len(own["labels"]))}
            for own in rows
        ]
        return transformers.default_data_collator(padded)

    arguments = transformers.Seq2SeqTrainingArguments(
        "peer",
        learning_rate=hub.fine_tuning_rate(model) / 3,
        warmup_steps=0.06,
        eval_strategy="epoch",
        predict_with_generate=True,
        generation_max_length=64,
        report_to="none",
    )
    trainer = transformers.Seq2SeqTrainer(
        model, arguments, collate, load("train"), load("validation")
    )
    trainer.train()
    tokens = trainer.predict(load("test")).predictions
    texts = processor.batch_decode(
        np.where(tokens < 0, model.config.eos_token_id, tokens), skip_special_tokens=True
    )
    return jiwer.wer(list(map(plain_words, split("test")["text"])), list(map(plain_words, texts)))


PEERS: dict[str, Callable[[str], float]] = {"unet": unet, "embedder": embedder, "whisper": whisper}
BANKING = ["data.columns.label=category", "data.subset=4000", "trainer.max_epochs=1"]
#: Each set's task, path, settings, score, peer and the peer's settings.
SETS = {
    "wbc": ("segmentation", "wbc", [], "miou", "unet", ["usual"]),
    "xquad": ("text_embedding", "xquad/xquad.en.json", [], "ndcg", "embedder", ["usual", "tuned"]),
    "banking77": ("text_embedding", "banking77", BANKING, "ndcg", "embedder", ["usual", "tuned"]),
    "an4": ("speech_recognition", "an4", [], "wer", "whisper", ["usual"]),
}


def main(data: str, *names: str) -> None:
    header("Set", "Run by", "Seconds", "Score", "Before training")
    for name in names or SETS:
        task, path, settings, score, peer, peer_settings = SETS[name]
        usual = [f"+experiment={task}", "run_dir=run", f"data.path={Path(data).absolute() / path}"]
        with tempfile.TemporaryDirectory() as folder:
            done = script(Path(folder), "train", *usual, "export_splits=jsonl", *settings)
            scores = json.loads(Path(folder, "run/metrics.json").read_bytes())
            found = [
                f"{scores[k]:.3f}" for k in (f"test/{score}", f"initial/{score}") if k in scores
            ]
            row(name, "Kindling", f"{done.seconds:.0f}", *found)
            for own in peer_settings:
                done = python(Path(folder), Path(__file__).absolute(), "--peer", peer, own)
                row(name, f"{peer}, {own}", f"{done.seconds:.0f}", f"{printed(done.output)[0]:.3f}")


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        print("RESULT", PEERS[sys.argv[2]](sys.argv[3]))
    else:
        main(*sys.argv[1:])
