from onnxsmith.optimizer.inlining import InlinePass as InlinePass
from onnxsmith.optimizer.inlining import inline as inline
from onnxsmith.optimizing import OptimizePass as OptimizePass
from onnxsmith.optimizing import optimize as optimize
from onnxsmith.options import rule_names as rule_names
