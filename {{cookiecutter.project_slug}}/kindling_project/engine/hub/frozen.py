"""Holds the frozen base of a LoRA model in little memory, and leaves it out of checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import UserError

#: The state dict's entry that identifies the base's files.
DIGEST = "base_digest"


class FrozenLinear(nn.Linear):
    """Its weight may be in half precision, which is what autocast would round it to anyway."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            return functional.linear(input, self.weight, self.bias)
        return functional.linear(input, self.weight.to(input.dtype), self.bias)

    def hold_in(self, dtype: torch.dtype) -> None:
        """The engine calls this once it knows the type that products are computed in."""
        is_deferred = hasattr(self.weight, "source")
        if not self.weight.requires_grad and not is_deferred:
            self.weight.data = self.weight.data.to(dtype)

    def make_plain(self) -> None:
        """Becomes an nn.Linear in float32."""
        self.float().__class__ = nn.Linear  # type: ignore[assignment]


class QuantizedLinear(nn.Linear):
    """Its weight is in bitsandbytes' NF4 form, and is expanded only for the time of a product."""

    scales: nn.Parameter

    @classmethod
    def convert(cls, layer: Any) -> None:
        try:
            from bitsandbytes.functional import quantize_4bit
        except ImportError as error:
            raise UserError("4 bits need a library: pip install -e '.[quantize]'") from error
        packed, state = quantize_4bit(layer.weight.data.float(), blocksize=64, quant_type="nf4")
        layer.__class__ = cls
        layer.weight = nn.Parameter(packed, requires_grad=False)
        layer.scales = nn.Parameter(state.absmax, requires_grad=False)

    def expanded(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        shape = torch.Size((self.out_features, self.in_features))
        state = QuantState(self.scales.float(), shape, blocksize=64, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(self.weight.data, state)

    def make_plain(self) -> None:
        self.weight = nn.Parameter(self.expanded(torch.float32), requires_grad=False)
        del self.scales
        self.__class__ = nn.Linear  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        output = _QuantizedProduct.apply(input, self)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _QuantizedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return functional.linear(input, layer.expanded(input.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient @ context.layer.expanded(gradient.dtype), None


class BaseWeights:
    """Keeps a network's weights out of its state dict for as long as they are the base's.

    A weight is stored from the moment that it is unfrozen, or that a checkpoint replaces it.
    """

    def __init__(self, network: nn.Module, names: set[str], digest: str) -> None:
        self.names = names
        self.digest = torch.tensor(list(digest.encode()), dtype=torch.uint8)
        self._prefix = ""
        network._register_state_dict_hook(self._leave_out)
        network.register_load_state_dict_pre_hook(self._check)
        network.register_load_state_dict_post_hook(self._excuse)

    def _leave_out(self, network: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        self.names = {name for name in self.names if not network.get_parameter(name).requires_grad}
        for name in self.names:
            del state[prefix + name]
        if self.names:
            state[prefix + DIGEST] = self.digest

    def _check(self, network: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        self._prefix = prefix
        if not torch.equal(state.pop(prefix + DIGEST, self.digest), self.digest):
            raise UserError(
                "These LoRA adapters were trained on other weights than those of model.name. Name "
                "the base model that run.json lists under base_model, as model.name=FOLDER."
            )
        replaced = {name for name in self.names if _is_replaced(network, name, state, prefix)}
        self.names -= replaced
        for name in replaced:
            layer = network.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, FrozenLinear):  # A checkpoint's weight must not be rounded.
                layer.make_plain()

    def _excuse(self, network: nn.Module, keys: Any) -> None:
        absent = {self._prefix + name for name in self.names}
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in absent]


def _is_replaced(network: nn.Module, name: str, state: Mapping[str, Any], prefix: str) -> bool:
    return prefix + name in state or getattr(network.get_parameter(name), "is_replaced", False)
