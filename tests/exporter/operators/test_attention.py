"""Attention, spelled out and as ONNX's operator."""

import math

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, module, op_types
from torch import randn

attend = F.scaled_dot_product_attention
AXES = {0: "batch", 2: "queries"}, {0: "batch", 2: "keys"}, {0: "batch", 2: "keys"}
SIZES = [(2, 3, 5), (1, 1, 1), (3, 4, 2)]


def heads(batch, queries, keys, groups=4):
    return randn(batch, 4, queries, 8), randn(batch, groups, keys, 8), randn(batch, groups, keys, 6)


def additive(fill):
    return lambda keep: randn(keep.shape).masked_fill(~keep, fill)


@pytest.mark.parametrize("opset", [13, 20, 23, 28])
@pytest.mark.parametrize("kind", [torch.clone, additive(-math.inf), additive(torch.finfo().min)])
@pytest.mark.parametrize("layout", ["b1qk", "b11k", "qk", "4q1"])
def test_masks_with_fully_masked_rows(layout, kind, opset):
    torch.manual_seed(0)
    names = {"b": "batch", "q": "queries", "k": "keys"}

    def call(*sizes):
        keep = torch.rand([dict(zip("bqk", sizes)).get(c) or int(c) for c in layout]) < 0.6
        keep[0] = False
        return *heads(*sizes, groups=2), kind(keep)

    program = check_export(
        lambda q, k, v, mask: attend(q, k, v, mask, enable_gqa=True),
        *(call(*sizes) for sizes in SIZES),
        dynamic_shapes=(*AXES, {i: names[c] for i, c in enumerate(layout) if c in names}),
        opset_version=opset,
    )
    assert ("Attention" in op_types(program)) == (opset >= 23)


@pytest.mark.parametrize("opset", [20, 23, 24])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.0}, {"scale": -2.0}, {}])
def test_options_and_empty_axes(options, opset):
    empty = [(0, 2, 2), (2, 0, 0), (2, 0, 2), (2, 2, 0)] if opset < 23 else []
    calls = (heads(*sizes) for sizes in SIZES + empty)
    check_export(
        lambda q, k, v: attend(q, k, v, **options), *calls, dynamic_shapes=AXES, opset_version=opset
    )


@pytest.mark.parametrize("opset", [20, 23])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types(dtype, opset):
    keep = torch.ones(3, 5, dtype=torch.bool).tril(-1)
    example = *(x.to(dtype) for x in heads(2, 3, 5)), keep
    tolerance = 8 * torch.finfo(dtype).eps
    check_export(
        lambda *x: attend(*x), example, opset_version=opset, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("opset", [20, 23, 28])
@pytest.mark.parametrize("fill", [torch.finfo(torch.float16).min, -math.inf])
def test_float16_with_fully_masked_rows(fill, opset):
    torch.manual_seed(0)
    mask = additive(fill)(torch.ones(3, 5, dtype=torch.bool).tril(-1))
    example = tuple(x.half() for x in (*heads(2, 3, 5), mask))
    check_export(lambda *x: attend(*x), example, opset_version=opset, rtol=1e-2, atol=1e-2)


def test_layers_share_what_the_mask_decides():
    def count(layers):
        def forward(x, keep):
            for _ in range(layers):
                x = attend(x, x, x, keep)
            return x

        return len(op_types(check_export(forward, (randn(2, 2, 3, 4), randn(3, 3) > 0))))

    assert count(3) - count(2) == 7


def test_private_overloads():
    example = *heads(2, 3, 5)[:2], randn(2, 4, 5, 8), randn(3, 5)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    check_export(lambda q, k, v, mask: flash(q, k, v, attn_mask=mask), example)
    check_export(lambda *x: torch.ops.aten._scaled_dot_product_attention_math(*x), example)


@pytest.mark.parametrize("opset", [20, 23])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"softcap": 0.5, "qk_matmul_output_mode": 3}]
)
def test_onnx_attention(options, opset):
    def forward(q, k, v, *past):
        return torch.onnx.ops.attention(
            q, k, v, None, *past, q_num_heads=4, kv_num_heads=2, **options
        )

    def call(new, old):
        return *(randn(2, new, n) for n in (16, 8, 8)), randn(2, 2, old, 4), randn(2, 2, old, 4)

    check_export(forward, call(3, 2), opset_version=opset)


@pytest.mark.parametrize("opset", [20, 23])
@pytest.mark.parametrize("options", [{}, {"interleaved": True, "rotary_embedding_dim": 4}])
def test_onnx_rotary_embedding(options, opset):
    half = options.get("rotary_embedding_dim", 8) // 2
    layer = module(
        lambda self, x, at: torch.onnx.ops.rotary_embedding(x, self.cos, self.sin, at, **options),
        cos=randn(9, half),
        sin=randn(9, half),
    )
    calls = ((randn(2, 3, n, 8), torch.randint(9, (2, n))) for n in (4, 1, 6))
    check_export(layer, *calls, dynamic_shapes=({2: "n"}, {1: "n"}), opset_version=opset)
