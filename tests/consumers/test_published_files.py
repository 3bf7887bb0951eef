"""The file tools on a model that another toolchain has quantized and published."""

import huggingface_hub
import numpy as np
import onnxruntime
import pytest

import onnxsmith
from onnxsmith import ir

pytestmark = pytest.mark.quick

FIRST_TOKEN = """<ir_version: 10, opset_import: ["" : 21]>
    first (float[1, 32, 384] last_hidden_state) => (float[1, 384] embedding) <int64 zero = {0}>
    { embedding = Gather<axis = 1>(last_hidden_state, zero) }"""


@pytest.fixture(scope="module")
def quantized():
    return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def test_it_is_optimized_into_a_newer_opset(quantized):
    model = onnxsmith.optimize(onnxsmith.load(quantized), opset_version=17, verify=True)
    assert ir.summarize(model)["operators"]["LayerNormalization"] == 13


def test_static_sizes_are_verified_although_the_runtime_fuses_them_otherwise(quantized, tmp_path):
    edited = onnxsmith.edit(quantized, pin={"token_type_ids": 0}, sizes={"batch_size": 1})
    merged = onnxsmith.merge([quantized, ir.parse(FIRST_TOKEN)], tmp_path / "merged.onnx")
    assert edited.verification and merged.verification

    ids = np.arange(2000, 2032)[None]
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    want = onnxruntime.InferenceSession(quantized).run(None, feeds)[0][0, 0]
    got = onnxruntime.InferenceSession(tmp_path / "merged.onnx").run(None, feeds)[0][0]
    assert want @ got / np.linalg.norm(want) / np.linalg.norm(got) > 0.99
