"""Write what each release of ONNX Runtime added, by installing each one and asking it.

Usage: python scripts/make_runtime_releases.py FIRST_MINOR LAST_MINOR
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

DESTINATION = Path(__file__).parent.parent / "src/onnxsmith/inspection/runtime_releases.json"


def features() -> list[str]:
    """The IR versions, opsets, CPU kernels and own operators of the imported runtime."""
    import onnxruntime
    from onnx import helper, parser
    from onnxruntime.capi import _pybind_state as registry

    graph = parser.parse_graph("g (float[1] x) => (float[1] y) { y = Neg(x) }")

    def loads(ir_version: int, opsets: dict[str, int]) -> bool:
        imports = [helper.make_opsetid(*entry) for entry in ({"": 13} | opsets).items()]
        model = helper.make_model(graph, ir_version=ir_version, opset_imports=imports)
        try:
            onnxruntime.InferenceSession(model.SerializeToString())
        except Exception:
            return False
        return True

    onnxruntime.set_default_logger_severity(4)
    found = [f"IR version {n}" for n in range(8, 20) if loads(n, {})]
    found += [f"ai.onnx opset {n}" for n in range(19, 35) if loads(8, {"": n})]
    found += [f"ai.onnx.ml opset {n}" for n in range(3, 9) if loads(8, {"ai.onnx.ml": n})]
    for kernel in registry.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            found.append(f"{kernel.op_name}-{kernel.version_range[0]}")
    for schema in registry.get_all_operator_schema():
        if schema.domain == "com.microsoft":
            name = f"com.microsoft.{schema.name}"
            found.append(name)
            found += [f"{name} with input {n}" for n in range(len(schema.inputs))]
            found += [f"{name} with {attribute}" for attribute in schema.attributes]
    return found


def features_of(release: str) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        install = ["pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([sys.executable, "-m", *install, f"onnxruntime=={release}.*"], check=True)
        environment = os.environ | {"PYTHONPATH": folder}
        return set(json.loads(subprocess.check_output([sys.executable, __file__], env=environment)))


def main(first: int, last: int) -> None:
    seen = features_of(f"1.{first}")
    added = {}
    for release in (f"1.{minor}" for minor in range(first + 1, last + 1)):
        new = features_of(release) - seen
        seen |= new
        # The parts of a new operator are no newer than the operator.
        added[release] = sorted(x for x in new if x.partition(" with ")[0] not in new - {x})
    DESTINATION.write_text(json.dumps(added, indent=0) + "\n")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(*map(int, sys.argv[1:]))
    else:
        print(json.dumps(features()))
