"""The works of the GPU benchmark. Each side is a script with its arguments, and ours are first."""

import json
from typing import NamedTuple

from common import HERE, PROJECT

Command = list[str]
#: A side that has this in its name is compiled.
COMPILED = "compiled"


class Work(NamedTuple):
    #: The works of a group start together, and then take turns.
    group: str
    #: The models and data sets that gpu_inputs.py must make.
    inputs: tuple[str, ...]
    #: The steps that warm up, that empty the loader's queue, and that are timed. Trainer sorts
    #: fifty batches at a time by length, so only a multiple of fifty steps is a fair sample.
    steps: tuple[int, int, int]
    sides: dict[str, Command]


def ours(experiment: str, *settings: str) -> Command:
    speed_ups = ("gpu.varlen_attention=auto", "gpu.cuda_graphs=auto")
    return [str(PROJECT / "train.py"), f"+experiment={experiment}", *speed_ups, *settings]


def both_ways(*arguments: str) -> dict[str, Command]:
    return {
        "Kindling": ours(*arguments, "task.compile=false"),
        "Kindling, compiled": ours(*arguments, "task.compile=true"),
    }


def peer(function: str, **options: object) -> Command:
    arguments = [f"{key}={json.dumps(value)}" for key, value in options.items()]
    return [str(HERE / "gpu_peers.py"), function, *arguments]


def bert(data: str, steps: tuple[int, int, int]) -> Work:
    settings = ("model.name=./bert", f"data.path={data}", "preprocessor.max_length=512")
    inputs = {"model": "bert", "data": data}
    sides = both_ways("text_classification", *settings) | {
        "Trainer": peer("trainer", **inputs),
        "Trainer, tuned": peer("trainer", **inputs, tuned=True),
        "Trainer, tuned and compiled": peer("trainer", **inputs, tuned=True, compiled=True),
    }
    return Work("bert", ("bert", data), steps, sides)


def llama(data: str, batch: int, lora: int, steps: tuple[int, int, int]) -> Work:
    settings = ["model.name=./llama", f"data.path={data}", f"data.batch_size={batch}"]
    settings += [f"model.lora_rank={lora}", "preprocessor.max_length=2048"]
    inputs = {"model": "llama", "data": data, "batch": batch, "lora": lora}
    sides = both_ways("causal_lm", *settings, "trainer.accumulate_grad_batches=1") | {
        "TRL": peer("trl", **inputs),
        "TRL, tuned": peer("trl", **inputs, tuned=True),
        "TRL, tuned, with Liger": peer("trl", **inputs, tuned=True, liger=True),
    }
    return Work("llama", ("llama", data), steps, sides)


def images(model: str, batch: int, steps: tuple[int, int, int]) -> Work:
    settings = [f"model.name=./{model}", "data.path=photos", f"data.batch_size={batch}"]
    settings += ["data.split.validation=0.01", "data.split.test=0.01"]
    inputs = {"model": model, "data": "photos", "batch": batch}
    sides = both_ways("image_classification", *settings) | {
        "timm": peer("timm_loop", **inputs),
        "timm, compiled": peer("timm_loop", **inputs, compiled=True),
    }
    if batch > 32:
        sides["One constant batch"] = peer("timm_loop", **inputs, constant=True)
        sides["One constant batch, compiled"] = peer(
            "timm_loop", **inputs, constant=True, compiled=True
        )
    return Work("images", (model, "photos"), steps, sides)


TABLE_SIDES = {
    "Kindling": ours("tabular", "data.path=table"),
    "Kindling, gpu.cuda_graphs=true": ours("tabular", "data.path=table", "gpu.cuda_graphs=true"),
    "A bare loop": peer("table_loop", data="table"),
}
#: These works time a training step.
STEPS = {
    "bert-short": bert("short", (70, 10, 100)),
    "bert-long": bert("long", (50, 10, 50)),
    "llama": llama("problems", 16, 0, (8, 0, 50)),
    "llama-lora": llama("problems", 16, 16, (12, 0, 50)),
    "llama-2048": llama("documents", 4, 0, (3, 0, 10)),
    "resnet50": images("resnet50", 256, (4, 36, 30)),
    "resnet18": images("resnet18", 256, (4, 36, 30)),
    "vit-small": images("vit_small_patch16_224", 32, (5, 40, 100)),
    "table": Work("images", ("table",), (20, 0, 300), TABLE_SIDES),
}

TRAIN = ours("text_classification", "model.name=./bert", "data.path=short", "trainer.max_epochs=3")
PREDICT = [str(PROJECT / "predict.py"), "run_dir=trained", "input=unlabelled", "output=ours.csv"]
#: These works time a whole command, from a cold cache. The second uses the first one's run.
COMMANDS = {
    "train": {
        "Kindling": [*TRAIN, "run_dir=trained", "data.cache_dir=cold"],
        "Trainer, tuned": peer("trainer", model="bert", data="short", tuned=True, whole=True),
    },
    "predict": {
        "Kindling": PREDICT,
        "pipeline, sorted, bfloat16": peer("pipeline", model="bert", data="unlabelled"),
    },
}
