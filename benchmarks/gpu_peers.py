"""What people run on a GPU without Kindling: python gpu_peers.py FUNCTION KEY=JSON...

A tuned Trainer has bfloat16, TF32, batches grouped by length and loader workers.
"""

import itertools
import json
import sys
import tempfile
from typing import Any

import datasets
import pandas as pd
import torch
import transformers

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TUNED = {"bf16": HAS_GPU, "tf32": HAS_GPU, "train_sampling_strategy": "group_by_length"}


def _turn() -> Any:
    from gpu_turns import Turn  # It imports Lightning, which a whole command must not wait for.

    return Turn()


def _clock() -> Any:
    turn = _turn()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            turn.step_ends()

    return Clock()


def _arguments(batch: int, each_epoch: bool = False) -> dict[str, Any]:
    often = "epoch" if each_epoch else "no"
    return {
        "output_dir": tempfile.mkdtemp(dir="."),
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 8 * batch,
        "eval_strategy": often,
        "save_strategy": often,
        "save_total_limit": 1,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": not HAS_GPU,
    }


def trainer(
    model: str, data: str, tuned: bool = False, compiled: bool = False, whole: bool = False
) -> None:
    """With `whole`, it validates and saves after each of three epochs, and then tests."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    train, test = (pd.read_csv(f"{data}/{split}.csv") for split in ("train", "test"))
    classes = {name: number for number, name in enumerate(sorted(set(train.label)))}

    def encoded(rows: pd.DataFrame) -> datasets.Dataset:
        labels = [classes[name] for name in rows.label]
        return datasets.Dataset.from_dict({**tokenizer(list(rows.text)), "labels": labels})

    splits = encoded(train).train_test_split(0.1, seed=0)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=len(classes)
    )
    callbacks = [] if whole else [_clock()]
    workers = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
    arguments = _arguments(32, whole) | (TUNED | workers if tuned else {})
    runner = transformers.Trainer(
        network,
        transformers.TrainingArguments(**arguments, torch_compile=compiled),
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    runner.train()
    runner.evaluate(encoded(test))


def trl(
    model: str, data: str, batch: int, lora: int = 0, tuned: bool = False, liger: bool = False
) -> None:
    """Tuned, it also drops its activation checkpointing. Under LoRA, its base is bfloat16."""
    import peft
    from trl import SFTConfig, SFTTrainer

    rows = pd.read_json(f"{data}/rows.jsonl", lines=True).rename(columns={"response": "completion"})
    if "prompt" in rows:
        rows["prompt"] += "\n"
    dtype = torch.bfloat16 if lora else torch.float32
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    arguments = _arguments(batch) | {"bf16": HAS_GPU, "max_length": 2048}
    if tuned:
        arguments |= TUNED | {"gradient_checkpointing": False, "use_liger_kernel": liger}
    adapter = (
        peft.LoraConfig(r=lora, lora_alpha=2 * lora, target_modules="all-linear") if lora else None
    )
    clock = _clock()
    SFTTrainer(
        network,
        SFTConfig(**arguments),
        train_dataset=datasets.Dataset.from_pandas(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        peft_config=adapter,
        callbacks=[clock],
    ).train()


def timm_loop(
    model: str, data: str, batch: int, compiled: bool = False, constant: bool = False
) -> None:
    """This is timm's loader and loop, with bfloat16, channels last and cuDNN's autotuner."""
    import joblib
    import timm

    torch.backends.cudnn.benchmark = True
    network = timm.create_model(f"local-dir:{model}", num_classes=10)
    size = network.pretrained_cfg["input_size"]
    images = timm.data.ImageDataset(data)
    turn = _turn()
    network.to(DEVICE, memory_format=torch.channels_last)
    if compiled:
        network.compile()
    batches: Any = timm.data.create_loader(
        images,
        size,
        batch,
        is_training=True,
        scale=(0.4, 1),
        color_jitter=0,
        num_workers=max(1, joblib.cpu_count() - 1),
        pin_memory=HAS_GPU,
        device=torch.device(DEVICE),
    )
    if constant:
        pixels = torch.randn(batch, *size, device=DEVICE).to(memory_format=torch.channels_last)
        batches = itertools.repeat((pixels, torch.randint(10, (batch,), device=DEVICE)))
    optimizer = torch.optim.AdamW(network.parameters(), 5e-4, fused=True)
    for pixels, labels in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            logits = network(pixels.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turn.step_ends()


def table_loop(data: str) -> None:
    """Trains Kindling's own network for tables, on batches that have been made beforehand."""
    from kindling_project import engine

    config = engine.compose("tabular", f"data.path={data}", "data.num_workers=0")
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    task = engine.build_task(config, datamodule.data.stats)
    batches = [batch.inputs for batch in datamodule.train_dataloader()]
    turn = _turn()
    optimizer = torch.optim.AdamW(task.to(DEVICE).parameters(), fused=True)
    for batch in batches:
        loss = task.step({name: values.to(DEVICE) for name, values in batch.items()})["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        turn.step_ends()


def pipeline(model: str, data: str) -> None:
    """Predicts in half precision, with the texts sorted by length."""
    rows = pd.read_csv(f"{data}/rows.csv")
    order = rows.text.str.len().sort_values().index
    classify = transformers.pipeline(
        "text-classification", model, dtype=torch.bfloat16, device=DEVICE
    )
    found = pd.DataFrame(classify(list(rows.text[order]), batch_size=512), index=order)
    found.sort_index().to_csv("pipeline.csv")


if __name__ == "__main__":
    pairs = (argument.split("=", 1) for argument in sys.argv[2:])
    globals()[sys.argv[1]](**{key: json.loads(value) for key, value in pairs})
