"""Conv-BatchNorm folding, for frozen stages and for inference."""

import copy

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from dist_train.models import int8
from dist_train.models.network import Network
from dist_train.runtime import hardware


def for_inference(network: Network) -> Network:
    """The copy of a model that embedding, validation, `evaluate`, `predict` and `suggest` all run."""
    network = copy.deepcopy(network).eval().requires_grad_(False)
    fold_frozen(network)
    if network.inference_precision == torch.int8:
        int8.quantise(network.body, network.precision)
    # Autocast would convert these weights again for every batch. The classifier computes in float32.
    heads = {layer for head in network.heads() for layer in head.modules()}
    for layer in network.body.modules():
        if type(layer) in (nn.Conv2d, nn.Linear) and layer not in heads:
            layer.to(network.precision)
            if type(layer) is nn.Linear and network.precision == torch.float32:
                layer.__class__ = _FrozenLinear
    return network


@torch.no_grad()
def fold_frozen(network: Network) -> None:
    """Fold each frozen BatchNorm into the frozen convolution before it. The state dict stays as it is."""
    for convolution, norm in _foldable(network.body):
        learns = any(value.requires_grad for value in (*convolution.parameters(), *norm.parameters()))
        if learns or norm.training or norm.running_mean is None or norm.running_var is None:
            continue
        weight, bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        for name, tensor in (("folded_weight", weight), ("folded_bias", bias)):
            convolution.register_buffer(name, tensor.data.to(network.precision), persistent=False)
        convolution.__class__, norm.__class__ = _FoldedConvolution, _FoldedNorm


class _FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return hardware.linear(input, self.weight, self.bias)


class _FoldedConvolution(nn.Conv2d):
    folded_weight: Tensor
    folded_bias: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.folded_weight, self.folded_bias)


class _FoldedNorm(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        for layer in self.children():  # timm's BatchNormAct2d holds its activation.
            input = layer(input)
        return input


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        holds_norm = any(isinstance(inner, nn.BatchNorm2d) for inner in module.modules())
        return isinstance(module, nn.BatchNorm2d) or not holds_norm


def _foldable(body: nn.Module) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Each plain convolution with the BatchNorm that alone reads its output."""
    try:
        calls = [node for node in _Tracer().trace(body).nodes if node.op == "call_module"]
    except (fx.proxy.TraceError, TypeError, RuntimeError):  # Its control flow depends on its input.
        return []
    names = [node.target for node in calls]
    layers = {node: body.get_submodule(node.target) for node in calls if names.count(node.target) == 1}
    return [
        (layer, norm)
        for node, layer in layers.items()
        if type(layer) is nn.Conv2d and len(node.users) == 1
        for norm in map(layers.get, node.users)
        if isinstance(norm, nn.BatchNorm2d) and type(norm).__name__ in ("BatchNorm2d", "BatchNormAct2d")
    ]
