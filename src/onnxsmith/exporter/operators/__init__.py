"""How torch operators become ONNX nodes. Each module here registers one family on import.

From the bottom up: `registry` holds the tables, `support` the helpers that families share, and
`invocation` calls a lowering. `special` and then `aten` build on those. `nn`, `linalg`,
`quantized` and `decompositions` build on `aten`, and not on one another.
"""

import pkgutil
from importlib import import_module

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
