"""Models on a GPU, and files on the CUDA provider. The reference is eager PyTorch."""

import onnxruntime
import pytest
import torch
from torch import nn

import onnxsmith

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
SEQUENCES = {"dynamic_shapes": ({0: "batch", 1: "length"},)}


class Recurrent(nn.Linear):
    def forward(self, x):
        assert x.device == self.weight.device and x.is_cuda == self.weight.is_cuda
        state = torch.zeros(len(x), 8, dtype=x.dtype, device=self.weight.device)
        for step in x.unbind(1):
            state = (super().forward(state) + step).tanh()
        return state * 2 if state.sum() > 0 else state + torch.arange(8, device=x.device)


MODELS = {
    "loop": lambda: Recurrent(8, 8),
    "lstm": lambda: nn.LSTM(8, 16, 2, batch_first=True),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_the_gpu(name, dtype):
    torch.manual_seed(0)
    model = MODELS[name]().to("cuda", dtype)
    program = onnxsmith.export(model, (torch.randn(2, 5, 8).to("cuda", dtype),), **SEQUENCES)
    assert program.verification.compared and not program.verification.inconclusive
    assert all(weight.is_cuda for weight in model.parameters())


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="this build of ONNX Runtime is for the CPU",
)
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("name", MODELS)
def test_a_file_on_the_cuda_provider(name, target):
    torch.manual_seed(0)
    example = (torch.randn(2, 5, 8),)
    program = onnxsmith.export(MODELS[name](), example, target=target, provider="cuda", **SEQUENCES)
    assert program.provider_check.outcome.ok
