"""How torch operators become ONNX nodes. Each module here registers one family on import."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
