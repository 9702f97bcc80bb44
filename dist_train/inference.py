"""Faster copies of a model that will not learn any more."""

import copy

from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from dist_train.model import Network


def for_inference(network: Network) -> Network:
    """A copy in evaluation mode, with each BatchNorm folded into the convolution before it."""
    network = copy.deepcopy(network).eval().requires_grad_(False)
    body = network.body
    for convolution, norm in _foldable(body):
        body.set_submodule(convolution, fuse_conv_bn_eval(*map(body.get_submodule, (convolution, norm))))
        # timm's BatchNormAct2d holds its activation, which must stay.
        body.set_submodule(norm, getattr(body.get_submodule(norm), "act", nn.Identity()))
    # Autocast would convert these weights again for every batch. The classifier computes in float32.
    heads = {layer for head in network.heads() for layer in head.modules()}
    for layer in body.modules():
        if type(layer) in (nn.Conv2d, nn.Linear) and layer not in heads:
            layer.to(network.precision)
    return network


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        holds_norm = any(isinstance(inner, nn.BatchNorm2d) for inner in module.modules())
        return isinstance(module, nn.BatchNorm2d) or not holds_norm


def _foldable(body: nn.Module) -> list[tuple[str, str]]:
    """Names of each plain convolution and the BatchNorm that alone reads its output."""
    try:
        calls = [node for node in _Tracer().trace(body).nodes if node.op == "call_module"]
    except (fx.proxy.TraceError, TypeError, RuntimeError):  # Its control flow depends on its input.
        return []
    names = [node.target for node in calls]
    return [
        (node.target, reader.target)
        for node in calls
        if type(body.get_submodule(node.target)) is nn.Conv2d and len(node.users) == 1
        for reader in node.users
        if reader in calls
        and type(body.get_submodule(reader.target)).__name__ in ("BatchNorm2d", "BatchNormAct2d")
        and names.count(node.target) == names.count(reader.target) == 1
    ]
