"""Checks that this project works on this machine's GPU: python -m tests.gpu_check

It needs no network, since it trains small models with random weights on the bundled samples. It
goes on after a failure, and prints one table. With one GPU, two NCCL ranks share that card.
"""

import argparse
import os
import re
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import joblib
import torch

from . import harness
from .harness import ROOT, Command, read_csv, read_json, read_scores
from .test_experiments import SAMPLES

#: These experiments stand for the others in the checks of precisions, speed-ups and several ranks.
EXAMPLES = ("text_classification", "causal_lm", "image_classification", "tabular", "custom")
SPEED_UPS = ("gpu.varlen_attention=auto", "gpu.cuda_graphs=auto")
#: SGD's momentum is a weighted sum of all the steps' gradients, so two runs can be compared by it.
BY_GRADIENTS = ("optimizer=sgd", "optimizer.lr=1e-5", "trainer.max_steps=7")
#: How far two runs' gradients may differ, as a fraction of their norm.
TOLERANCES = {"32-true": 0.002, "bf16-mixed": 0.05, "16-mixed": 0.05, "bf16-true": 0.1}
#: The forecasting sample has two series, and each is forecast for 24 steps.
FORECAST_ROWS = 2 * 24


class Experiment:
    """Has a method for each check. A method returns what it measured, or raises."""

    def __init__(self, name, folder, accelerator):
        self.name, self.folder, self.accelerator = name, folder, accelerator
        self.device = f"trainer.accelerator={accelerator}"
        self.half = half_precision(accelerator)
        folder.mkdir(parents=True)
        self.settings = [self.device, "data.batch_size=13", "trainer.max_epochs=2"]
        self.settings += ["scheduler=constant", "scheduler.warmup=0", "trainer.devices=1"]
        self.settings += [*SPEED_UPS, *harness.tiny_overrides(name, folder)]
        if name == "image_classification":
            from . import tiny

            # Unlike the tests' usual image model, ResNet has BatchNorm.
            self.settings += [f"model.name={tiny.image_model(folder / 'resnet', 'resnet18')}"]

    def start(self, run, *settings, **environment):
        return harness.start(self.folder, self.name, run, *self.settings, *settings, **environment)

    def trains(self):
        self.start("run", f"trainer.precision={self.half}").succeeds()
        loss = read_json(self.folder / "run/metrics.json")["test/loss"]
        assert loss < float("inf"), f"The test loss is {loss}."
        return f"test loss {loss:.3f}"

    def evaluates(self):
        Command(self.folder, "evaluate", "run_dir=run", self.device).succeeds()
        first = read_json(self.folder / "run/metrics.json")["test/loss"]
        again = read_scores(self.folder / "run/evaluation.json")["test/loss"]
        assert abs(again - first) <= 1e-4 * abs(first), f"The test loss {first} became {again}."
        return f"the loss differs by {abs(again - first):.0e}"

    def predicts(self):
        arguments = ("run_dir=run", f"input={ROOT / SAMPLES[self.name]}", "output=out.csv")
        Command(self.folder, "predict", *arguments, self.device).succeeds()
        rows = read_csv(self.folder / "out.csv")
        expected = len(read_csv(self.folder / "run/splits.csv"))
        if self.name == "forecasting":
            expected = FORECAST_ROWS
        assert len(rows) == expected, f"There are {len(rows)} rows in place of {expected}."
        assert not any(row["error"] for row in rows), "Some rows have no prediction."
        return f"{len(rows)} rows"

    def exports(self):
        Command(self.folder, "export", "run_dir=run", "output=exported").succeeds()
        return ""

    def resumes(self):
        settings = [f"trainer.precision={self.half}", "+trainer.deterministic=true"]
        if self.name == "text_classification":
            settings += ["+model.hidden_dropout_prob=0.1"]
            settings += ["+model.attention_probs_dropout_prob=0.1"]
        self.start("whole", *settings).succeeds()
        self.start("parts", *settings, "trainer.max_steps=2").succeeds()
        self.start("parts", *settings, "extend=true").succeeds()
        is_same = harness.same_weights(self.folder / "whole", self.folder / "parts")
        assert is_same, "The resumed run ends with other weights."
        return "the same weights, bit for bit"

    def plain_run(self):
        """Makes the run that `agrees` compares with."""
        self.start("plain", *BY_GRADIENTS, "trainer.precision=32-true", **NO_TF32).succeeds()
        return ""

    def agrees(self, title, precision, *settings, ranks=1):
        run = re.sub(r"\W+", "_", title)
        settings = (*BY_GRADIENTS, f"trainer.precision={precision}", *settings)
        if ranks == 1 or self.accelerator == "cpu" or torch.cuda.device_count() >= ranks:
            jobs = [self.start(run, *settings, f"trainer.devices={ranks}", **NO_TF32)]
        else:
            jobs = [self.start(run, *settings, **own) for own in ranks_on_one_card(ranks)]
        try:
            for job in jobs:
                job.succeeds()
        finally:
            for job in jobs:
                job.kill()
        expected, found = (gradients(self.folder / name) for name in ("plain", run))
        distance = float((found - expected).norm() / expected.norm())
        assert distance < TOLERANCES[precision], f"The gradients differ by {distance:.1%}."
        replays = read_json(self.folder / run / "run.json")["pace"]["graph_replays"]
        assert replays or "gpu.cuda_graphs=true" not in settings, "No graph was replayed."
        return f"the gradients differ by {distance:.0e}" + f", in {replays} replays" * bool(replays)

    def stages(self):
        """Returns the checks by name, in stages. A stage may use the runs of an earlier one."""
        first = {"train": self.trains, "resume": self.resumes}
        second = {"evaluate": self.evaluates, "predict": self.predicts, "export": self.exports}
        if self.name not in EXAMPLES:
            return first, second
        half, accumulate = self.half, "trainer.accumulate_grad_batches=2"
        has_batchnorm = self.name == "image_classification"
        variants = {"bfloat16": ("bf16-mixed",), "bfloat16 weights": ("bf16-true",)}
        if half != "bf16-mixed":
            variants = {}
        if self.accelerator == "cuda":
            variants["float16"] = ("16-mixed",)
            variants["CUDA graphs"] = (half, "gpu.cuda_graphs=true", accumulate)
            variants["plain kernels"] = (
                half,
                "gpu.cuda_graphs=false",
                "gpu.varlen_attention=false",
            )
        if has_batchnorm and "CUDA graphs" in variants:
            variants["CUDA graphs"] = (half, "gpu.cuda_graphs=true")
        variants["automatic accumulation"] = (half, "trainer.accumulate_grad_batches=auto")
        variants["compiled"] = (half, "task.compile=true")
        for name, own in variants.items():
            second[name] = partial(self.agrees, name, *own)
        several = {"DDP": ("32-true", accumulate), "DDP, half precision": (half, accumulate)}
        several |= {"FSDP": ("32-true", "trainer=fsdp")}
        several |= {"FSDP, half precision": (half, "trainer=fsdp")}
        if has_batchnorm:  # Only GPUs can share its statistics, and never across micro-batches.
            several = {"SyncBatchNorm": ("32-true",)} if self.accelerator == "cuda" else {}
        for name, own in several.items():
            second[name] = partial(self.agrees, name, *own, ranks=2)
        return first | {"float32": self.plain_run}, second


#: cuDNN's convolutions round to TF32 by default, which would hide a small difference.
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}


def half_precision(accelerator):
    is_old = accelerator == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    return "16-mixed" if is_old else "bf16-mixed"


def ranks_on_one_card(count):
    """NCCL refuses two ranks on one GPU, unless each passes for a host of its own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return [NO_TF32 | shared | {"RANK": str(n), "NCCL_HOSTID": f"host{n}"} for n in range(count)]


def gradients(run):
    saved = torch.load(run / "checkpoints/last.ckpt", weights_only=True, map_location="cpu")
    states = saved["optimizer_states"][0]["state"]
    return torch.cat([states[key]["momentum_buffer"].flatten().double() for key in sorted(states)])


def outcome(check):
    """Returns whether a check passed, what it found, and the whole text of any error."""
    try:
        return True, check(), ""
    except Exception as error:
        text = str(error).strip() or repr(error)
        errors = [line for line in text.splitlines() if "Error" in line]
        return False, (errors or text.splitlines())[-1][:150], text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", help="all experiments with a sample by default")
    parser.add_argument("--cpu", action="store_true", help="rehearses the check without a GPU")
    parser.add_argument("--skip", default="^$", help="a pattern of the checks to leave out")
    parser.add_argument("--log", type=Path, default=Path("outputs/gpu_check.log"))
    options = parser.parse_args()
    if unknown := set(options.experiments) - set(SAMPLES):
        parser.error(f"{min(unknown)} is not one of {', '.join(SAMPLES)}.")
    # The commands are forked from one process, so looking for a GPU must not start CUDA in it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if not options.cpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To rehearse the check without one, add --cpu.")
    accelerator = "cpu" if options.cpu else "cuda"
    began, results = time.monotonic(), {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(joblib.cpu_count()) as pool:
        names = options.experiments or SAMPLES
        plans = {name: Experiment(name, Path(folder, name), accelerator).stages() for name in names}
        for stage in (0, 1):
            checks = {
                (name, title): check
                for name, stages in plans.items()
                for title, check in stages[stage].items()
                if not re.search(options.skip, title)
            }
            results |= zip(checks, pool.map(outcome, checks.values()), strict=True)

    print("| Experiment | Check | Result | Found |\n| --- | --- | --- | --- |")
    for (name, title), (passed, found, _) in sorted(results.items(), key=lambda item: item[0][0]):
        print(f"| {name} | {title} | {'passed' if passed else 'FAILED'} | {found} |")
    failures = [f"=== {': '.join(key)}\n{text}\n" for key, (_, _, text) in results.items() if text]
    device = "the CPU" if options.cpu else torch.cuda.get_device_name()
    print(
        f"\n{len(results) - len(failures)} of {len(results)} checks passed on {device}, with torch "
        f"{torch.__version__}, in {time.monotonic() - began:.0f} seconds."
    )
    if failures:
        options.log.parent.mkdir(parents=True, exist_ok=True)
        options.log.write_text("\n".join(failures), "utf-8")
        sys.exit(f"{options.log} has the output of the commands that failed.")


if __name__ == "__main__":
    main()
