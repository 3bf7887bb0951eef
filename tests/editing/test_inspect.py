import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import ir
from onnxsmith.cli import app
from onnxsmith.inspection import oldest_runtime


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_a_folder_its_values_and_its_work(tmp_path):
    nn = torch.nn
    layers = nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 2, 2), nn.Linear(7, 5)
    model = nn.Sequential(nn.Sequential(*layers), nn.Flatten(), nn.Linear(70, 3)).eval()
    x = torch.randn(3, 4, 8, 8)
    (tmp_path / "onnx").mkdir()
    (tmp_path / "config.json").write_text("{}")
    program = onnxsmith.export(model, (x,), dynamic_shapes=({0: "n"},), verify=False)
    program.model.metadata_props["licence"] = "<b>free</b>"
    program.save(tmp_path / "onnx/model.onnx")
    with FlopCounterMode(display=False) as counter:
        model(x)

    found = json.loads(inspect(tmp_path, "--json", "--values", "--size", "n=3").output)
    summary = found["models"]["onnx/model.onnx"]
    assert found["files"]["config.json"] == 2
    assert 2 * sum(summary["multiply_adds"].values()) == counter.get_total_flops()
    conv = {"name": "0.0/conv", "type": "f32[3, 6, 6, 6]", "source": "Conv", "module": "0.0"}
    assert conv in summary["values"]

    text = inspect(tmp_path, "--report", tmp_path / "r.html").output
    assert re.search(r"licence +<b>free</b>", text) and re.search(r"Conv +1 +3888\*n", text)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<b>free" not in page and "f32[n, 4, 8, 8]" in page
    assert re.findall('data-name="(.*?)"', page)[:3] == ["0", "0", "1"]
    assert set(re.findall('href="#(.*?)"', page)) <= set(re.findall(' id="(.*?)"', page))
    assert inspect(tmp_path, "--size", "m=1").exit_code == 2


def test_a_folder_without_models(tmp_path):
    assert "holds no .onnx file" in str(inspect(tmp_path).exception)


@pytest.mark.parametrize(
    ("ir_version", "opset", "call", "release"),
    [
        (4, 9, "Neg(x)", "1.0"),
        (8, 17, "Neg(x)", "1.12"),
        (10, 17, "Neg(x)", "1.18"),
        (10, 23, "Attention(x, x, x)", "1.23"),
        (10, 19, "DeformConv(x, x, x)", "1.25"),
        (10, 18, f"com.microsoft.GroupQueryAttention({', '.join('x' * 17)})", "1.32"),
        (10, 99, "Neg(x)", None),
    ],
)
def test_the_oldest_runtime(ir_version, opset, call, release):
    model = ir.parse(f"""<ir_version: {ir_version}, opset_import: ["": {opset}, "com.microsoft": 1]>
        g (float[1] x) => (float[1] y) {{ y = {call} }}""")
    assert oldest_runtime(model).release == release
