"""Checking published architectures, made tiny."""

import torch
from export_kit import check_export, op_types
from torch import randn

IMAGE = {0: "batch", 2: "height", 3: "width"}


def sharpened(model):
    """The usual small weights would hide a wrong mask below the tolerance."""
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model.eval()


def images(channels, *shapes):
    return [(randn(batch, channels, height, width),) for batch, height, width in shapes]


def count_ifs(model, inputs, *axes):
    program = check_export(model, *inputs, dynamic_shapes=axes, rtol=1e-3, atol=1e-4)
    return op_types(program).count("If")
