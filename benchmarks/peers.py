"""The scripts that people write without Kindling: python benchmarks/peers.py JSON

Each trains on splits/train.jsonl, scores splits/test.jsonl and saves its model. `tuned` turns on
the peer's fastest settings. The last line printed has the training steps' seconds and the score.
"""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch

#: Emulated bfloat16 would slow a peer down.
HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def rows() -> Any:
    import datasets

    files = {name: f"splits/{name}.jsonl" for name in ("train", "test")}
    return datasets.load_dataset("json", data_files=files, cache_dir="peer_cache")


def settings(job: Any) -> dict[str, Any]:
    tuned = {"bf16": HAS_BFLOAT16, "train_sampling_strategy": "group_by_length"}
    if job.task == "image_classification":  # its depthwise convolutions are slower in bfloat16
        tuned = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    return {
        "output_dir": "peer",
        "per_device_train_batch_size": job.batch,
        "per_device_eval_batch_size": job.batch,
        "num_train_epochs": job.epochs,
        "learning_rate": job.lr,
        "warmup_steps": 0.06,
        "use_cpu": True,
        "disable_tqdm": True,
        "seed": job.seed,
    } | (tuned | {"save_strategy": "no"} if job.tuned else {})


def finish(trainer: Any) -> tuple[float, float]:
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.seconds = time.perf_counter() - self.start

    trainer.add_callback(clock := Clock())
    trainer.train()
    trainer.save_model()
    scores = trainer.evaluate()
    return clock.seconds, scores.get("eval_accuracy", scores["eval_loss"])


def accuracy(found: Any) -> dict[str, float]:
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


def trainer(job: Any) -> tuple[float, float]:
    import transformers as hf

    if job.task == "image_classification":
        return image_trainer(job)
    data, tokenizer = (
        rows(),
        hf.AutoTokenizer.from_pretrained(
            job.model, add_prefix_space=job.task == "token_classification"
        ),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    names: list[str] = []
    if job.task == "text_classification":
        names = sorted(set(data["train"]["label"]))
        head, collator = "SequenceClassification", hf.DataCollatorWithPadding(tokenizer)

        def encode(row: Any) -> Any:
            return {**tokenizer(row["text"]), "labels": names.index(row["label"])}
    elif job.task == "token_classification":
        names = sorted({tag for split in data.values() for tags in split["label"] for tag in tags})
        head, collator = "TokenClassification", hf.DataCollatorForTokenClassification(tokenizer)

        def encode(row: Any) -> Any:
            words = (encoded := tokenizer(row["text"], is_split_into_words=True)).word_ids()
            pairs = zip(words, [None, *words], strict=False)
            tags = [
                -100 if w in (None, last) else names.index(row["label"][w]) for w, last in pairs
            ]
            return {**encoded, "labels": tags}
    elif job.task == "masked_lm":
        head, collator = "MaskedLM", hf.DataCollatorForLanguageModeling(tokenizer)

        def encode(row: Any) -> Any:
            return tokenizer(row["text"], return_special_tokens_mask=True)
    elif job.task == "seq2seq":
        head, collator = "Seq2SeqLM", hf.DataCollatorForSeq2Seq(tokenizer)

        def encode(row: Any) -> Any:
            return tokenizer(row["prompt"], text_target=row["response"])
    else:
        head, collator = "CausalLM", hf.DataCollatorForSeq2Seq(tokenizer)

        def encode(row: Any) -> Any:
            prompt = tokenizer.encode(row["prompt"] + "\n")
            answer = [*tokenizer.encode(row["response"]), tokenizer.eos_token_id]
            return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    data = data.map(encode, remove_columns=data["train"].column_names, load_from_cache_file=False)
    size = {"num_labels": len(names)} if names else {}
    model = getattr(hf, f"AutoModelFor{head}").from_pretrained(job.model, dtype="float32", **size)
    metric = accuracy if job.task == "text_classification" else None
    arguments = hf.TrainingArguments(**settings(job))
    return finish(hf.Trainer(model, arguments, collator, *data.values(), compute_metrics=metric))


def trl(job: Any) -> tuple[float, float]:
    from trl import SFTConfig, SFTTrainer

    data = rows().map(lambda row: {"prompt": row["prompt"] + "\n", "completion": row["response"]})
    tuned = {"gradient_checkpointing": False} if job.tuned else {}
    arguments = SFTConfig(**settings(job), **tuned)
    return finish(SFTTrainer(job.model, arguments, None, data["train"], data["test"]))


class Pictures(torch.utils.data.Dataset):
    def __init__(self, split: str, transform: Any) -> None:
        with open(f"splits/{split}.jsonl") as file:
            self.rows, self.transform = list(map(json.loads, file)), transform
        self.names = sorted({row["label"] for row in self.rows})

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        from PIL import Image

        pixels = self.transform(Image.open(self.rows[index]["image"]).convert("RGB"))
        return {"pixel_values": pixels, "labels": self.names.index(self.rows[index]["label"])}


def pictures() -> list[Pictures]:
    """With Kindling's augmentation."""
    from timm.data import create_transform

    training = create_transform(224, is_training=True, scale=(0.4, 1), color_jitter=0)
    return [Pictures("train", training), Pictures("test", create_transform(224))]


def image_trainer(job: Any) -> tuple[float, float]:
    import transformers as hf

    data = pictures()
    head = {"num_labels": len(data[0].names), "ignore_mismatched_sizes": True}
    model = hf.AutoModelForImageClassification.from_pretrained(job.model, **head)
    if job.tuned:
        model.to(memory_format=torch.channels_last)
    arguments = hf.TrainingArguments(**settings(job))
    return finish(hf.Trainer(model, arguments, None, *data, compute_metrics=accuracy))


def timm_loop(job: Any) -> tuple[float, float]:
    import timm

    torch.manual_seed(job.seed)
    train, test = pictures()
    layout = torch.channels_last if job.tuned else torch.contiguous_format
    model = timm.create_model(f"hf-hub:{job.model}", True, num_classes=len(train.names))
    optimizer = torch.optim.AdamW(
        model.to(memory_format=layout).parameters(), job.lr, fused=job.tuned
    )
    workers = {"num_workers": 1, "persistent_workers": True} if job.tuned else {}
    loader = torch.utils.data.DataLoader(train, job.batch, shuffle=True, **workers)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.epochs * len(loader))
    start = time.perf_counter()
    for batch in (batch for _ in range(job.epochs) for batch in loader):
        logits = model(batch["pixel_values"].contiguous(memory_format=layout))
        torch.nn.functional.cross_entropy(logits, batch["labels"]).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    seconds = time.perf_counter() - start
    torch.save(model.eval().state_dict(), "peer.pt")
    with torch.inference_mode():
        batches = torch.utils.data.DataLoader(test, job.batch)
        right = sum((model(b["pixel_values"]).argmax(1) == b["labels"]).sum() for b in batches)
    return seconds, right / len(test)


def pipeline(job: Any) -> tuple[float, float]:
    import pandas as pd
    import transformers

    texts, start = pd.read_csv(job.input)["text"], time.perf_counter()
    if job.tuned:
        texts = texts.sort_values(key=lambda column: column.str.len())
    kind = "bfloat16" if job.tuned and HAS_BFLOAT16 else "float32"
    classify = transformers.pipeline("text-classification", job.model, dtype=kind)
    found = pd.DataFrame(classify(texts.tolist(), batch_size=64), texts.index)
    found.sort_index().to_csv("peer.csv")
    return time.perf_counter() - start, 0


if __name__ == "__main__":
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    print("RESULT", *map(float, globals()[job.peer](job)))
