"""Each model is exported once for each set of options, and given to its consumers as it is."""

import functools
import os
from pathlib import Path

import pytest
import torch
import transformers
from consumer_kit import SMOLLM2, answering
from export_kit import op_types
from mock_hub import mock_hub
from portable_types import unportable_types

from onnxsmith.hub import export_pretrained

HERE = Path(__file__).parent


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: part of `make test-consumers-quick`")
    config.addinivalue_line("markers", "timm: runs in the environment that has timm")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    @functools.cache
    def export(source, **options):
        folder = tmp_path_factory.mktemp("export")
        programs = export_pretrained(source, folder, **options).programs.values()
        for program in () if "target" in options else programs:  # what TensorRT's parser refuses
            assert "If" not in op_types(program) and not unportable_types(program)
        return folder

    return export


def save_tiny_decoder(folder, model_type, **settings):
    """SmolLM2's tokenizer and sizes, with two narrow layers of random weights."""
    sizes = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind.from_pretrained(SMOLLM2, **sizes, **settings)
    config.model_type = model_type
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_decoder(tmp_path_factory):
    return save_tiny_decoder(tmp_path_factory.mktemp("tiny_decoder"), "llama")


@pytest.fixture(scope="session")
def windowed_decoder(tmp_path_factory):
    return save_tiny_decoder(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=4)


@pytest.fixture(params=[pytest.param("tiny", marks=pytest.mark.quick), "windowed", "smollm2"])
def decoder(request):
    if request.param == "smollm2":
        return SMOLLM2
    return request.getfixturevalue(f"{request.param}_decoder")


@pytest.fixture(scope="session")
def hub():
    with mock_hub() as server:
        yield server


@pytest.fixture(scope="session")
def optimum(hub, tmp_path_factory):
    """It sees no hub but the mock."""
    python = os.environ.get("OPTIMUM_PYTHON", HERE.parents[1] / ".venv-optimum/bin/python")
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path_factory.mktemp("hf_home"))}
    with answering([python, "-I", HERE / "run_optimum.py"], os.environ | own) as ask:
        yield lambda call, **request: ask(call=call, **request)["result"]


@pytest.fixture(scope="session")
def transformers_js():
    with answering(["node", HERE / "run_transformers_js.mjs"]) as ask:
        yield ask
