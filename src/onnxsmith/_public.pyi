"""The top-level names, as editors and type checkers see them."""

from onnxsmith.diagnostics import BuildError as BuildError
from onnxsmith.diagnostics import ExportError as ExportError
from onnxsmith.diagnostics import GraphError as GraphError
from onnxsmith.diagnostics import HubError as HubError
from onnxsmith.diagnostics import ModelFileError as ModelFileError
from onnxsmith.diagnostics import OnnxsmithError as OnnxsmithError
from onnxsmith.diagnostics import RewriteError as RewriteError
from onnxsmith.diagnostics import ScriptError as ScriptError
from onnxsmith.diagnostics import UnsupportedOperatorError as UnsupportedOperatorError
from onnxsmith.diagnostics import VerificationError as VerificationError
from onnxsmith.exporter import Program as Program
from onnxsmith.exporter import export as export
from onnxsmith.ir import load as load
from onnxsmith.ir import save as save
from onnxsmith.language import ModelBuilder as ModelBuilder
from onnxsmith.language import OnnxFunction as OnnxFunction
from onnxsmith.language import decompile as decompile
from onnxsmith.language import graph as graph
from onnxsmith.language import load_weights as load_weights
from onnxsmith.language import script as script
from onnxsmith.language import traced as traced
from onnxsmith.onnx_opset import *  # noqa: F403
from onnxsmith.onnx_types import *  # noqa: F403
from onnxsmith.ops import Op as Op
from onnxsmith.ops import Opset as Opset
from onnxsmith.optimizer import inline as inline
from onnxsmith.optimizer import optimize as optimize
from onnxsmith.rewriter import rewrite as rewrite
from onnxsmith.rewriter import rule as rule
from onnxsmith.verifier import compare as compare
