"""Masks of every kind, a small encoder, and running a file beside the model that it came from."""

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn
from torch.nn import functional as F

import onnxsmith
from onnxsmith import ir

LOWEST = torch.finfo(torch.float32).min
LENGTH = 12
AXES = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
_PLACES = np.arange(LENGTH)
# On the right, on the left, holes, none, all, a single token, both sides.
ODD_MASKS = np.array(
    [
        *(_PLACES < 5, _PLACES > 6, _PLACES % 2, _PLACES < 0, _PLACES >= 0, _PLACES == 7),
        (_PLACES > 2) & (_PLACES < 6),
    ],
    np.int64,
)
MASKS = [
    ODD_MASKS,
    ODD_MASKS[:1],
    ODD_MASKS[[4, 4]],
    np.random.default_rng(0).integers(0, 2, (9, 17)),
    *(
        np.full(shape, kept)
        for shape in [(1, 1), (3, 1), (2, 3), (0, 3), (2, 0)]
        for kept in (0, 1)
    ),
]


def keys(mask):
    return mask[:, None, None, :]


def filled(scores, mask):
    return scores.masked_fill(keys(mask) == 0, LOWEST)


def mean(x, mask):
    return (x * mask[..., None]).sum(1) / (mask.sum(1, keepdim=True) + 1)


class Encoder(nn.Module):
    def __init__(self, masking=filled, pooling=mean, between=lambda x, mask: x):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(50, 16)
        self.projections = nn.ModuleList(nn.Linear(16, 48) for _ in range(3))
        self.outputs = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.masking, self.pooling, self.between = masking, pooling, between
        self.eval()

    def forward(self, ids, mask):
        x = self.embedding(ids)
        for projection, output in zip(self.projections, self.outputs):
            q, k, v = projection(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            weights = self.masking(q @ k.transpose(2, 3), mask).softmax(-1)
            x = F.layer_norm(x + output((weights @ v).transpose(1, 2).flatten(2)), (16,))
            x = self.between(x, mask)
        return self.pooling(x, mask)


def call(mask):
    ids = np.random.default_rng(0).integers(3, 50, mask.shape)
    return {"ids": torch.from_numpy(ids), "mask": torch.from_numpy(mask)}


def export(module, dynamic_shapes=AXES, mask=ODD_MASKS[:2], **options):
    options = {"target": "onnxruntime", "verify": False, **options}
    return onnxsmith.export(module, kwargs=call(mask), dynamic_shapes=dynamic_shapes, **options)


def default_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    onnx.checker.check_model(proto := ir.to_proto(model), full_check=True)
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def assert_matches(model, module, masks=MASKS, tolerance=2e-4):
    """On each mask that PyTorch accepts, which must be most of them."""
    session, compared = default_session(model), 0
    for mask in masks:
        try:
            with torch.no_grad():
                expected = module(**call(mask)).numpy()
        except (RuntimeError, IndexError):
            continue
        got = session.run(None, {name: x.numpy() for name, x in call(mask).items()})[0]
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, atol=tolerance, rtol=tolerance, err_msg=str(mask))
        compared += 1
    assert compared > len(masks) / 2


def rows_in_layers(model, mask):
    """How many rows each product with a weight really has, in a run on this mask."""
    products = [node for node in model.graph if node.op_type in ("Gemm", "MatMul")]
    results = [node.outputs[0] for node in products if node.inputs[1].const_value is not None]
    part = ir.extract(model, model.graph.inputs, results)
    feeds = {name: x.numpy() for name, x in call(mask).items()}
    return [x.size // x.shape[-1] for x in onnxsmith.ops.Session(part).run(feeds)]
