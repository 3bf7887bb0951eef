"""Making a model smaller and faster without changing what it computes.

`optimize` and `OptimizePass` also quantize and verify, so they are defined above this package.
"""

from onnxsmith._lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
