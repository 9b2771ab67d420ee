"""A gsm8k run's test loss before training, computed by transformers alone, one row at a time.

python benchmarks/reference_loss.py RUN DATA/gsm8k
"""

import csv
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M"


def main(run: Path, data: Path) -> None:
    lines = [line for name in ("train", "test") for line in (data / f"{name}.jsonl").open("rb")]
    with (run / "splits.csv").open() as file:
        chosen = [int(row["row"]) for row in csv.DictReader(file) if row["split"] == "test"]
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    total, count = 0.0, 0
    for row in (json.loads(lines[number]) for number in chosen):
        prompt = tokenizer.encode(row["question"].strip() + "\n")
        answer = [*tokenizer.encode(row["answer"].strip()), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        with torch.no_grad():
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    print(f"{total / count:.6f} over {len(chosen)} rows")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
