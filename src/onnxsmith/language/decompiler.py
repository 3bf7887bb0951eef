"""From a model to the source of a script that builds it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import onnx

from onnxsmith import ir, ops
from onnxsmith.diagnostics import ModelFileError, ScriptError
from onnxsmith.ir import AttributeType, DataType, Graph, Node, RefAttr, Value
from onnxsmith.ir.io.data_users import require_not_loaded_data
from onnxsmith.ir.io.saving import writing
from onnxsmith.language import python_syntax, types
from onnxsmith.language.builder import DEFAULT_OPSET
from onnxsmith.language.python_syntax import plain
from onnxsmith.language.weights import large_tensors
from onnxsmith.ops.attribute_checks import check_attributes
from onnxsmith.ops.literals import literal_type

MAX_SOURCE_ELEMENTS = 1 << 20  # for a model that has no file to leave its weights in
_SYMBOLS = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "Div": "/",
    "MatMul": "@",
    "Less": "<",
    "Greater": ">",
}
_ANNOTATIONS = {
    AttributeType[kind + many]: f"Sequence[{name}]" if many else name
    for kind, name in (("INT", "int"), ("FLOAT", "float"), ("STRING", "str"))
    for many in ("", "S")
}


def decompile(
    model: ir.Model | onnx.ModelProto | str | PathLike[str], path: str | PathLike[str] | None = None
) -> str:
    """The source of a module whose script `main` builds an equivalent model.

    With `path`, the source is written there and large weights go to `<stem>.weights.onnx` beside
    it. Without, they are read from the model's own file, or spelled out if it has none.
    """
    model_file = Path(model).resolve() if isinstance(model, str | PathLike) else None
    if isinstance(model, ir.Model):
        model = ir.clone(model)
    else:
        model = ir.load(model_file) if model_file else ir.from_proto(model)
    check_attributes(model)
    weights = large_tensors(model)
    if path is None:
        if model_file is None and sum(held.size for held in weights) > MAX_SOURCE_ELEMENTS:
            message = "the model's weights are too large to be spelled out in source"
            raise ScriptError("cannot-decompile", message, fix="pass a path to write the script to")
        return _Module(model, weights if model_file else {}, plain(str(model_file))).source()
    if (path := Path(path)).is_dir():
        raise ModelFileError("file-access", f"cannot write {path}: it is a folder")
    store = path.with_suffix(".weights.onnx")
    if model_file in (path.resolve(), store.resolve()):
        raise ScriptError("cannot-decompile", f"the script would overwrite the model {model_file}")
    require_not_loaded_data(path)
    text = _Module(model, weights, f"Path(__file__).with_name({plain(store.name)})").source()
    if weights:
        constants = [ir.constant(held, name=name) for held, name in weights.items()]
        holder = Graph(outputs=constants, initializers=constants, name="weights")
        ir.save(
            ir.Model(holder, opset_imports=model.opset_imports, ir_version=model.ir_version), store
        )
    with writing(path):
        path.write_text(text, encoding="utf-8")
    return text


class _Module:
    """Writes one model as the source of a Python module."""

    def __init__(self, model: ir.Model, weights: dict[ir.Tensor, str], weights_file: str) -> None:
        self.model = model
        self.weights = weights
        self.weights_file = weights_file
        self.identifiers = python_syntax.Identifiers()
        self.opsets: dict[tuple[str, int], str] = {}
        self.constants: list[str] = []
        self.defined: set[Value] = set()
        self.names: dict[Value, str] = {}
        self.held: dict[Value, ir.Tensor] = {}  # the outputs of Constant nodes
        self.functions: dict[tuple[str, str, str], tuple[str, dict[str, str]]] = {}
        self.definitions: list[str] = []
        # Of the function being written:
        self.imports: dict[str, int] = model.opset_imports
        self.references: dict[str, str] = {}

    def source(self) -> str:
        try:
            return self._source()
        except RecursionError:
            raise python_syntax.unsupported("functions that call each other so deeply") from None

    def _source(self) -> str:
        model = self.model
        if not all(_attribute_types(each) is not None for each in model.functions.values()):
            ir.inline(model)
        standard = self._opset("", model.opset_imports.get("") or DEFAULT_OPSET)
        self.definitions.append(self._main(standard))
        opsets = [f"{name} = {_opset_source(*key)}" for key, name in self.opsets.items()]
        if self.weights:
            opsets.append(f"weights = onnxsmith.load_weights({self.weights_file})")
        parts = ["\n".join(opsets), "\n".join(self.constants)]
        end = 'if __name__ == "__main__":\n    onnxsmith.save(main.to_model(), sys.argv[1])\n'
        body = "\n\n\n".join(["\n\n".join(filter(None, parts)), *self.definitions, end])
        return f"{_imports(body)}\n\n{body}"

    def _main(self, standard: str) -> str:
        model, graph = self.model, self.model.graph
        declared = [value.type for value in graph.outputs]
        input_types = [value.type for value in graph.inputs]
        ops.infer_shapes(model)  # a file's own annotations can be stale
        for value, kind in zip(graph.inputs, input_types):
            value.type = kind
        kinds = [
            x.type if types.conflict(own, x.type) else own
            for own, x in zip(declared, graph.outputs)
        ]
        for value in (*graph.inputs, *graph.outputs):  # these get the first choice of names
            self._name(value)
        parameters = [self._parameter(value) for value in graph.inputs]
        defaults = [value.default is not None for value in graph.inputs]
        if defaults != sorted(defaults):
            parameters.insert(defaults.index(True), "*")
        outputs = [python_syntax.annotation(kind) or "object" for kind in kinds]
        returns = outputs[0] if len(outputs) == 1 else f"tuple[{', '.join(outputs)}]"
        lines = [
            python_syntax.call("def main", parameters, tail=f" -> {returns}:"),
            *self._body(graph, 4),
        ]
        options = [f"default_opset={standard}"]
        if any(self.names[value] != value.name for value in graph.inputs):
            options.append(f"input_names={plain([value.name for value in graph.inputs])}")
        options.append(f"output_names={plain([value.name for value in graph.outputs])}")
        for field in ("domain", "model_version", "doc_string", "metadata_props"):
            if value := getattr(model, field):
                options.append(f"{field}={plain(value)}")
        return "\n".join([python_syntax.call("@script", options), *lines])

    def _parameter(self, value: Value) -> str:
        text = self._name(value)
        if annotation := python_syntax.annotation(value.type):
            text += f": {annotation}"
        return text if value.default is None else f"{text} = {self._tensor(value.default)}"

    def _function(self, function: ir.Function) -> tuple[str, dict[str, str]]:
        """Write the function once, and give its name and those of its attributes."""
        if function.identifier() in self.functions:
            return self.functions[function.identifier()]
        name = self.identifiers.fresh(function.name, "function")
        kinds = _attribute_types(function)
        references = {each: self.identifiers.fresh(each) for each in kinds or ()}
        self.functions[function.identifier()] = name, references
        outer = self.imports, self.references
        self.imports = self.model.opset_imports | function.opset_imports
        self.references = references
        parameters = [f"{self._name(value)}=None" for value in function.graph.inputs]
        for each, kind in (kinds or {}).items():
            default = function.attributes.get(each)
            text = "None" if default is None else plain(default, single=True)
            parameters.append(f"{references[each]}: {_ANNOTATIONS[kind]} = {text}")
        opset = self._opset(function.domain, self.imports.get(function.domain, 1))
        lines = [f"@script({opset})", python_syntax.call(f"def {name}", parameters, tail=":")]
        self.definitions.append("\n".join([*lines, *self._body(function.graph, 4)]))
        self.imports, self.references = outer
        return name, references

    def _body(self, graph: Graph, indent: int) -> list[str]:
        if not graph.outputs:
            raise python_syntax.unsupported("a graph without outputs")
        lines = [line for node in graph for line in self._node(node, indent)]
        lines = [line for line, before in zip(lines, ["", *lines]) if line or before]
        return [*lines, " " * indent + f"return {', '.join(map(self._value, graph.outputs))}"]

    def _node(self, node: Node, indent: int) -> list[str]:
        is_constant = node.op_identifier() == ("", "Constant", "")
        held = next(iter(node.attributes.values()), None) if is_constant else None
        if isinstance(held, ir.Tensor):
            self.held[node.outputs[0]] = held
            return []
        outputs = list(node.outputs)
        function = self.model.functions.get(node.op_identifier())
        known = ops.signature(node.domain, node.op_type, self.imports.get(node.domain, 1))
        if known and not known.outputs[-1].variadic:  # leave out what the node leaves out
            least = max(1, sum(output.required for output in known.outputs))
            while len(outputs) > least and outputs[-1].name == "":
                outputs.pop()
        targets = [self._name(value) if value.name != "" else "_" for value in outputs]
        inputs = self._inputs(node, None if function else known)
        margin, lines = " " * indent, list[str]()
        attributes = {k: self._attribute(k, v, lines, indent) for k, v in node.attributes.items()}
        if function is not None:
            head, references = self._function(function)
            attributes = {references[k]: v for k, v in attributes.items() if k in references}
            targets += ["_"] * (len(function.graph.outputs) - len(targets))
        elif self._is_symbol(node):
            return [f"{margin}{targets[0]} = {f' {_SYMBOLS[node.op_type]} '.join(inputs)}"]
        else:
            head = self._operator(node, known is not None)
            if len(targets) == 1 and node.op_type == "Split":
                inputs.append("_outputs=1")
        if "_outputs" in attributes or "**" in attributes or not targets:
            raise python_syntax.unsupported(f"the node {node.op_type!r}")
        keywords = [
            f"{name}={text}"
            if python_syntax.is_plain_name(name)
            else f"**{{{plain(name)}: {text}}}"
            for name, text in attributes.items()
        ]
        return [
            *lines,
            margin
            + python_syntax.call(f"{', '.join(targets)} = {head}", inputs + keywords, indent),
        ]

    def _is_symbol(self, node: Node) -> bool:
        """Whether a Python operator says the same. Between two constants it would be NumPy's."""
        if node.domain or node.op_type not in _SYMBOLS or node.attributes or self.imports[""] < 7:
            return False
        return len(node.inputs) == 2 and any(
            x is not None and not self._constant(x) for x in node.inputs
        )

    def _operator(self, node: Node, has_schema: bool) -> str:
        if node.domain not in self.imports or (
            not has_schema and node.domain in ("", "ai.onnx.ml")
        ):
            raise python_syntax.unsupported(f"the unknown operator {node.op_type!r}")
        opset = self._opset(node.domain, self.imports[node.domain])
        shadowed = node.op_type in ("domain", "version", "functions", "add_function")
        if python_syntax.is_plain_name(node.op_type) and not shadowed:
            return f"{opset}.{node.op_type}"
        return f"Op({opset}, {plain(node.op_type)})"

    def _inputs(self, node: Node, known: ops.OpSignature | None) -> list[str]:
        """A small constant is written as a literal if that would take its type anyway."""
        literals: dict[int, ir.Tensor] = {}
        for position, value in enumerate(node.inputs):
            held = None if value is None or known is None else self._constant(value)
            if (
                held is not None
                and 0 < held.size <= 8
                and len(held.shape) < 2
                and held.dtype in _LITERALS
            ):
                literals[position] = held
        while literals:
            given = [
                literals[i].numpy().tolist() if i in literals else x
                for i, x in enumerate(node.inputs)
            ]
            wrong = [i for i, x in literals.items() if literal_type(known, given, i) is not x.dtype]
            if not wrong:
                break
            del literals[wrong[0]]
        texts = []
        for position, value in enumerate(node.inputs):
            if position in literals:
                texts.append(python_syntax.elements(literals[position]))
            else:
                texts.append("None" if value is None else self._value(value))
        return texts

    def _attribute(self, name: str, value: object, lines: list[str], indent: int) -> str:
        if isinstance(value, RefAttr):
            return self.references.get(value.name, "None")
        if isinstance(value, Graph):
            label = self.identifiers.fresh(name, "body")
            parameters = [self._parameter(each) for each in value.inputs]
            head = python_syntax.call(f"def {label}", parameters, indent, ":")
            margin = " " * indent
            lines += ["", f"{margin}@graph()", margin + head, *self._body(value, indent + 4), ""]
            return label
        if isinstance(value, ir.Tensor):
            text = self._tensor(value)
            return f"{text}.const_value" if value in self.weights else text
        if isinstance(value, ir.Type):
            return python_syntax.type_object(value)
        if isinstance(value, ir.EmptyList) and not value:
            return f"ir.EmptyList(ir.AttributeType.{value.type.name})"
        if isinstance(value, list):
            if value and isinstance(value[0], Graph | ir.Tensor):
                raise python_syntax.unsupported(f"the list of graphs or tensors in {name!r}")
            return f"[{', '.join(self._attribute(name, x, lines, indent) for x in value)}]"
        if name == "to" and type(value) is int and value in _DTYPES:
            return f"{DataType(value).name}.dtype"
        return plain(value, single=True)

    def _constant(self, value: Value) -> ir.Tensor | None:
        return self.held.get(value) or (None if value.producer() else value.const_value)

    def _value(self, value: Value) -> str:
        if (held := self._constant(value)) is not None and value not in self.defined:
            self.defined.add(value)
            self.constants.append(f"{self._name(value)} = {self._tensor(held)}")
        return self._name(value)

    def _tensor(self, held: ir.Tensor) -> str:
        return (
            f"weights[{plain(self.weights[held])}]"
            if held in self.weights
            else python_syntax.array(held)
        )

    def _name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = self.identifiers.fresh(value.name)
        return self.names[value]

    def _opset(self, domain: str, version: int) -> str:
        if (domain, version) not in self.opsets:
            self.opsets[domain, version] = self.identifiers.fresh(domain or "op", "custom")
        return self.opsets[domain, version]


_LITERALS = (DataType.FLOAT, DataType.DOUBLE, DataType.INT64, DataType.INT32, DataType.BOOL)
_DTYPES = set(DataType) - {DataType.UNDEFINED}


def _attribute_types(function: ir.Function) -> dict[str, AttributeType] | None:
    """The attributes that the body reads, or None if one is of a kind that scripts lack."""
    found = {
        value.name: value.type
        for node in function.graph.all_nodes()
        for value in node.attributes.values()
        if isinstance(value, RefAttr)
    }
    return found if all(kind in _ANNOTATIONS for kind in found.values()) else None


def _opset_source(domain: str, version: int) -> str:
    return f"Opset({plain(domain)}, {version})" if domain else f"onnxsmith.opset{version}"


def _imports(body: str) -> str:
    words = set(re.findall(r"\w+", body))

    def line(module: str, names: Sequence[str]) -> str:
        used = [name for name in names if name in words]
        return f"from {module} import {', '.join(used)}\n" if used else ""

    standard = "import sys\n" + line("pathlib", ["Path"]) + line("typing", ["Optional", "Sequence"])
    ours = line("onnxsmith", [*sorted(types.TENSOR_TYPES), "Op", "Opset", "graph", "ir", "script"])
    numpy = "import numpy as np\n\n" if "np" in words else ""
    return f"{standard}\n{numpy}import onnxsmith\n{ours}".rstrip()
