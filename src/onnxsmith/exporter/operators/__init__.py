"""How torch operators become ONNX nodes. Each module here registers one family on import."""

import pkgutil
from importlib import import_module

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
