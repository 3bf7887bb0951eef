"""Write the CPU kernels of the installed ONNX Runtime, which should be the oldest supported one.

Usage: python scripts/make_kernel_table.py
"""

import json
from pathlib import Path

from onnxruntime.capi import _pybind_state as registry

DESTINATION = Path(__file__).parent.parent / "src/onnxsmith/ops/cpu_kernels.json"


def kernel_table() -> dict[str, list]:
    """For each standard operator, each kernel's first and last version and its tensor types."""
    table = {}
    for kernel in registry.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            types = {
                variable: sorted(name for name in names if name.startswith("tensor("))
                for variable, names in sorted(kernel.type_constraints.items())
            }
            table.setdefault(kernel.op_name, []).append([*kernel.version_range, types])
    return {name: sorted(table[name], key=str) for name in sorted(table)}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in kernel_table().items())
    DESTINATION.write_text("{\n" + ",\n".join(lines) + "\n}\n")
