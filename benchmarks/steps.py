"""A training step beside transformers' Trainer: python benchmarks/steps.py DATA [TASK ...]

Both train the same model on the same batches, each in a fresh process, in alternating rounds.
Trainer has bfloat16 and fused AdamW, and is handed its batches ready-made. Kindling is run by
train.py with its defaults, and its time includes fetching.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from common import PROJECT, compose

from kindling_project.runs import build

WARM_UP, ROUNDS = 2, 2
#: The timed steps, and the overrides.
TASKS = {
    "text_classification": (30, "data.path={}/banking77/train.csv data.columns.label=category"),
    "token_classification": (6, "data.path={}/wnut17/wnut17train.conll"),
    "masked_lm": (4, "data.path={}/banking77/train.csv"),
    "seq2seq": (
        10,
        "data.path={}/e2e_nlg/devset.csv data.columns.prompt=mr data.columns.response=ref "
        "model.name=google-t5/t5-small",
    ),
    "causal_lm": (
        3,
        "data.path={}/gsm8k/test.jsonl data.columns.prompt=question data.columns.response=answer "
        "model.name=HuggingFaceTB/SmolLM2-135M data.batch_size=4",
    ),
}

HEADS = dict(
    zip(
        TASKS,
        ("SequenceClassification", "TokenClassification", "MaskedLM", "Seq2SeqLM", "CausalLM"),
        strict=True,
    )
)


class Clock(lightning.Callback, transformers.TrainerCallback):
    """Prints the mean seconds of `steps` steps after the warm-up, and ends the process."""

    def __init__(self, steps: int) -> None:
        self.steps, self.times = steps, list[float]()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == WARM_UP + self.steps:
            print((self.times[-1] - self.times[WARM_UP - 1]) / self.steps, flush=True)
            os._exit(0)

    def on_ignored(self, *_: Any, **__: Any) -> None:
        """The two libraries have hooks of these names, with different arguments."""

    on_train_batch_end = on_step_end
    on_train_end = on_ignored


def padded(batch: dict[str, Any], task: str) -> dict[str, torch.Tensor]:
    """A Kindling batch as transformers' collators would give it."""
    if task == "seq2seq":
        return {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    real = batch["real"]
    slots = (batch["starts"][:, None] + real.cumsum(1) - 1) * real
    inputs = {
        "input_ids": batch["input_ids"].flatten()[slots] * real,
        "attention_mask": real.long(),
    }
    if task == "text_classification":
        return inputs | {"labels": batch["label"]}
    labels = torch.full_like(batch["input_ids"].flatten(), -100)
    labels[batch["picks"] + (task == "causal_lm")] = batch["labels"]
    return inputs | {"labels": labels[slots].masked_fill(~real, -100)}


def run_trainer(task: str, steps: int, overrides: list[str]) -> None:
    config = compose(task, *overrides)
    data = build.datamodule(config)
    loaded = itertools.islice(data.loader("train", workers=0), WARM_UP + steps)
    batches = [padded(batch, task) for batch, _ in loaded]
    stats = data.prepared.stats
    classes = stats.get("labels") or stats.get("target", {}).get("names")
    head = {"num_labels": len(classes)} if classes else {}
    auto_class = getattr(transformers, f"AutoModelFor{HEADS[task]}")
    network = auto_class.from_pretrained(config["model"]["name"], dtype=torch.float32, **head)
    arguments = transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        bf16=True,
        use_cpu=True,
        optim="adamw_torch_fused",
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    clock = Clock(steps)
    transformers.Trainer(
        network, arguments, lambda rows: rows[0], batches, callbacks=[clock]
    ).train()


def seconds(folder: str, *command: object) -> float:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.absolute())}
    arguments = [sys.executable, *map(str, command)]
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


def main(data: str, *tasks: str) -> None:
    print("| Task | Trainer, ms | Kindling, ms | Ratio in each round |\n| --- | --- | --- | --- |")
    for task in tasks or TASKS:
        steps, text = TASKS[task]
        overrides = [item.format(Path(data).absolute()) for item in text.split()]
        clock = f"trainer.callbacks=[{{_target_: steps.Clock, steps: {steps}}}]"
        theirs, ours = [], []
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(ROUNDS):
                theirs.append(
                    seconds(
                        folder,
                        Path(__file__).absolute(),
                        "--trainer",
                        json.dumps([task, steps, overrides]),
                    )
                )
                ours.append(
                    seconds(
                        folder,
                        PROJECT / "train.py",
                        f"experiment={task}",
                        "trainer.accelerator=cpu",
                        clock,
                        *overrides,
                    )
                )
        ratios = ", ".join(f"{a / b:.2f}" for a, b in zip(theirs, ours, strict=True))
        means = " | ".join(f"{1000 * statistics.mean(times):,.0f}" for times in (theirs, ours))
        print(f"| {task} | {means} | {ratios} |", flush=True)


if __name__ == "__main__":
    run_trainer(*json.loads(sys.argv[2])) if sys.argv[1] == "--trainer" else main(*sys.argv[1:])
