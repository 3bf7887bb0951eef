"""Functions that torch's Python binding would specialize, reject or answer wrongly."""

import pkgutil
from importlib import import_module

# Any call of a torch function may be overridden, so these are not left to the index.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
