"""The callbacks that apply the `gpu` section, `task.compile=auto` and the layout of images."""

from functools import partial

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ..errors import UserError
from ..modules.task import BaseTask
from ..runs.config import Config
from ..terminal import say
from . import compiling
from .graphs import Graphs
from .networks import has_only_known_layers, hooks_inside, networks


def speed_ups(config: Config, module: LightningModule) -> list[Callback]:
    is_on_gpu = config.trainer.get("accelerator") == "cuda" and isinstance(module, BaseTask)
    is_sharded = config.trainer.get("strategy") == "fsdp"
    recomputes = config.task.get("activation_checkpointing", False)
    graphs = config.gpu.cuda_graphs
    may_capture = is_on_gpu and not is_sharded and not recomputes
    if graphs is True and not may_capture:
        raise UserError(
            "gpu.cuda_graphs=true needs a Task on a GPU, with neither FSDP nor activation "
            "checkpointing. Set it to auto."
        )
    callbacks: list[Callback] = [MatchedLayouts()]
    if is_on_gpu and takes_images(module) and not is_sharded:  # FSDP needs contiguous weights.
        callbacks.append(ChannelsLast())
    if is_on_gpu and config.task.get("compile") == "auto" and not recomputes:
        callbacks.append(CompileIfWorthIt())
    if may_capture and graphs:
        callbacks.append(CudaGraphs(required=graphs is True))
    return callbacks


def takes_images(module: nn.Module) -> bool:
    """Says whether the module gets images of one size, with their channels last in memory."""
    return any(getattr(layer, "gives_images", False) for layer in module.modules())


class ChannelsLast(Callback):
    """Lays out convolutions' weights as the images are, which spares cuDNN a copy in each call."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class MatchedLayouts(Callback):
    """Gives a resumed optimizer's state the layout of its parameters, as fused kernels assume.

    The checkpoint may come from another device, where the weights had another layout.
    """

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            for parameter, state in optimizer.state.items():
                for name, value in state.items():
                    is_alike = isinstance(value, Tensor) and value.shape == parameter.shape
                    if is_alike and value.stride() != parameter.stride():
                        state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


class CompileIfWorthIt(Callback):
    """Compiles a timm or transformers network, if the run is long enough to repay the time."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        model = module.get_submodule("model")
        found = networks(model)
        # Other models wait for the GPU or meet many shapes, and could be compiled again and again.
        has_few_shapes = getattr(model, "line_offset", None) is not None or takes_images(module)
        is_known = found and has_few_shapes and all(map(has_only_known_layers, found))
        if is_known and compiling.is_worth_it(model, trainer.max_steps):
            say("Compiling the model, which takes up to a minute or two.")
            compiling.compile_model(model)


class CudaGraphs(Callback):
    """Captures the libraries' networks in a model. If graphs are `required`, it captures any model.

    Other code could read values that a graph would not see change, such as a global variable.
    """

    def __init__(self, required: bool) -> None:
        self.required = required
        #: Each stand-in, with the name of its method and what the module had under that name.
        self.installed: list[tuple[Graphs, str, object]] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        model = module.get_submodule("model")
        name = getattr(model, "graphed_method", "forward")
        is_whole = name != "forward" or (self.required and not networks(model))
        for part in [model] if is_whole else networks(model):
            objection = partial(self._objection, part)
            graphs = Graphs(part, getattr(part, name), objection, self.required)
            self.installed.append((graphs, name, vars(part).get(name)))
            setattr(part, name, graphs)

    def _objection(self, part: nn.Module) -> str | None:
        if any(getattr(hook, "__self__", None) is not part for hook in hooks_inside(part)):
            return "it has hooks, which a graph would not run"
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in part.modules()):
            return "its SyncBatchNorm waits for the other processes"
        if not self.required and not all(map(has_only_known_layers, networks(part))):
            return "it has layers from outside the libraries"
        return None

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.required and trainer.global_step > 50 and not self.replays:
            say("Warning: gpu.cuda_graphs=true, but no step could be replayed as a graph.")
        self._remove()

    @property
    def replays(self) -> int:
        return sum(graphs.replays for graphs, _, _ in self.installed)

    def _remove(self, *_: object, **__: object) -> None:
        for graphs, name, previous in self.installed:
            delattr(graphs.module, name)
            if previous:
                setattr(graphs.module, name, previous)
        self.installed = []

    on_exception = _remove
