"""Fine-tuning beside TRL at its best settings: python language_models.py DATA [WORK ...]

Both sides train SmolLM2-135M-Instruct on the same rows, with the same batch size. The time is that
of the training steps, with DPO's reference passes. The peak is the whole command's.
"""

import json
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from common import header, python, row, script
from training import printed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Work(NamedTuple):
    kind: str
    tokens: int
    batch: int
    steps: int


WORKS = {f"{kind}-256": Work(kind, 256, 8, 3) for kind in ("full", "lora", "4bit")}
WORKS |= {f"{kind}-2048": Work(kind, 2048, 1, 2) for kind in ("full", "lora", "4bit")}
WORKS["dpo"] = Work("dpo", 512, 4, 2)


def write_rows(data: Path, folder: Path, work: Work) -> None:
    """gsm8k's problems for 256 tokens, and several in one chat for 2,048. DPO has real pairs."""

    def turn(role: str, content: str) -> dict[str, str]:
        return {"role": role, "content": content}

    problems = list(map(json.loads, (data / "gsm8k/train.jsonl").read_text().splitlines()))
    rows: list[Any] = []
    if work.kind == "dpo":
        for each in json.loads((data / "dpo_en_demo/data/dpo_en_demo.json").read_text()):
            said = [each[key]["value"] for key in ("chosen", "rejected")]
            prompt = each["conversations"][0]["value"]
            if len(each["conversations"]) == 1 and len(prompt) + max(map(len, said)) < 1600:
                answers = [[turn("assistant", text)] for text in said]
                sides = dict(zip(("chosen", "rejected"), answers, strict=True))
                rows.append({"prompt": [turn("user", prompt)], **sides})
    else:
        short = [each for each in problems if len(each["question"] + each["answer"]) < 560]
        generator = random.Random(0)
        for _ in range(work.batch * work.steps + 1):
            chosen = generator.sample(short, 1 if work.tokens == 256 else 11)
            turns = [(turn("user", p["question"]), turn("assistant", p["answer"])) for p in chosen]
            *prompt, answer = [each for pair in turns for each in pair]
            rows.append({"prompt": prompt, "completion": [answer]})
    lines = [json.dumps(each) + "\n" for each in rows[: work.batch * work.steps]]
    (folder / "rows.jsonl").write_text("".join(lines))


def kindling(folder: Path, work: Work) -> tuple[float, float]:
    settings = [f"+experiment={'preference' if work.kind == 'dpo' else 'causal_lm'}"]
    settings += [f"model.name={MODEL}", "data.path=rows.jsonl", f"data.batch_size={work.batch}"]
    settings += ["data.split.test=0", "data.split.validation=0", "trainer.max_epochs=1"]
    settings += [f"preprocessor.max_length={work.tokens}", "run_dir=run", "logger=none"]
    settings += ["trainer.callbacks=[{_target_: clock.FitClock}]"]
    settings += ["model.lora_rank=16"] * (work.kind != "full")
    settings += ["model.base_bits=4"] * (work.kind == "4bit")
    shutil.rmtree(folder / "run", ignore_errors=True)
    done = script(folder, "train", *settings)
    return printed(done.output)[0], done.gigabytes


def peer(name: str) -> None:
    import datasets
    import peft
    import transformers
    import trl
    from peers import HAS_BFLOAT16

    work = WORKS[name]
    loading: dict[str, Any] = {
        "dtype": "bfloat16" if HAS_BFLOAT16 and work.kind != "full" else "float32"
    }
    if work.kind == "4bit":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=loading["dtype"]
        )
        loading["device_map"] = "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **loading)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    kinds = (
        (trl.DPOTrainer, trl.DPOConfig) if work.kind == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    )
    arguments = kinds[1](
        "peer",
        per_device_train_batch_size=work.batch,
        num_train_epochs=1,
        max_length=work.tokens,
        use_cpu=True,
        bf16=HAS_BFLOAT16,
        gradient_checkpointing=False,
        save_strategy="no",
        **({} if work.kind == "dpo" else {"train_sampling_strategy": "group_by_length"}),
    )
    rows = datasets.load_dataset("json", data_files="rows.jsonl", cache_dir="peer_cache")["train"]
    trainer = kinds[0](
        model,
        args=arguments,
        train_dataset=rows,
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
        peft_config=None if work.kind == "full" else lora,
    )
    start = time.perf_counter()
    trainer.train()
    print("RESULT", time.perf_counter() - start)


def main(data: str, *names: str) -> None:
    header("Work", "Kindling, s", "TRL, s", "Ratio", "Kindling, GB", "TRL, GB")
    for name in names or WORKS:
        with tempfile.TemporaryDirectory() as place:
            write_rows(Path(data), folder := Path(place), WORKS[name])
            seconds, peak = kindling(folder, WORKS[name])
            done = python(folder, Path(__file__).absolute(), "--peer", name)
            theirs = printed(done.output)[0]
        figures = (seconds, theirs, theirs / seconds, peak, done.gigabytes)
        row(name, *(f"{figure:.1f}" for figure in figures))


if __name__ == "__main__":
    peer(*sys.argv[2:]) if sys.argv[1] == "--peer" else main(*sys.argv[1:])
