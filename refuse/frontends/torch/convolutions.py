"""A convolution that cuts an image into patches is a product, and cuDNN is slow on few channels.

This rewrites Dynamo's graph, so that the gradients are products too. One of 1 x 1 is left alone:
through cuBLAS it would take the GPU as long, and the host longer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from refuse.frontends.torch import nodes
from refuse.frontends.torch.layouts import hold_to_prediction
from refuse.frontends.torch.nodes import traced
from refuse.frontends.torch.settings import Settings

PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
FEW_CHANNELS = 8  # cuDNN first pads fewer, and turns the image over


def as_products(module: GraphModule, settings: Settings) -> None:
    for call in nodes.named_calls(module, torch.conv2d, PARAMETERS):
        options: Any = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | call.kwargs
        weight, result = traced(options["weight"]), traced(call)
        if not (
            settings.multiplies_halves(result)
            and result.ndim == 4
            and 0 not in nodes.shape_of(result)
        ):
            continue
        stride, padding, dilation = (_pair(options[name]) for name in PARAMETERS[3:6])
        is_tiled = nodes.is_fixed(weight) and stride == tuple(weight.shape[2:]) != (1, 1)
        is_plain = (padding, dilation, options["groups"]) == ((0, 0), (1, 1), 1)
        if is_tiled and is_plain and weight.shape[1] < FEW_CHANNELS:
            hold_to_prediction(call, trust=True)
            call.target = _by_patches
            call.kwargs = {name: options.get(name) for name in PARAMETERS[:3]}


def _pair(option: Any) -> tuple[Any, ...]:
    return tuple(option) if isinstance(option, tuple | list) else (option, option)


def _by_patches(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (images, channels, height, width), (_, _, tall, wide) = input.shape, weight.shape
    rows, columns = height // tall, width // wide
    patches = input[:, :, : rows * tall, : columns * wide]
    patches = patches.reshape(images, channels, rows, tall, columns, wide).permute(0, 2, 4, 1, 3, 5)
    if weight.stride(1) == 1:
        patches, weight = patches.movedim(3, -1), weight.movedim(1, -1)
    flat = torch.nn.functional.linear(
        patches.reshape(images * rows * columns, -1), weight.flatten(1), bias
    )
    result = flat.view(images, rows, columns, -1).permute(0, 3, 1, 2)
    return nodes.aten._unsafe_view(result, result.shape)  # which autograd takes for no view
