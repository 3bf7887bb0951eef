"""What can be said of a model without running it or reading its weights."""

from onnxsmith.inspection.inspection import Inspection
from onnxsmith.inspection.runtimes import oldest_runtime

__all__ = ["Inspection", "oldest_runtime"]
