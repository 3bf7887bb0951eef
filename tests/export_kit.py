"""Export a function, and compare the file in ONNX Runtime with eager PyTorch."""

import onnx
import torch

import onnxsmith
from onnxsmith import ops
from onnxsmith.exporter.inputs import containers
from onnxsmith.exporter.tensors import from_numpy, to_numpy


def module(forward, **members):
    """A module in eval mode from `forward(self, ...)`. Tensor members become buffers."""
    made = type("Tiny", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = type(member) is torch.Tensor
        made.register_buffer(name, member) if is_buffer else setattr(made, name, member)
    return made.eval()


def tensors_in(tree):
    return [leaf for _, leaf in containers.leaves(tree) if isinstance(leaf, torch.Tensor)]


def check_export(model, example, *others, rtol=1e-4, atol=1e-5, **options):
    """Export on `example`, a tuple of arguments, and check it and each of `others`."""
    program = onnxsmith.export(model, example, verify=False, **options)
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    session = ops.Session(proto.SerializeToString())
    for args in (example, *others):
        inputs = tensors_in((args, options.get("kwargs", {})))
        got = session.run(program.feeds(inputs))
        copies = containers.rebuilt(args, lambda _, x: x.clone() if torch.is_tensor(x) else x)
        with torch.no_grad():
            wanted = tensors_in(model(*copies, **options.get("kwargs", {})))
        assert len(got) == len(wanted) + len(program.assembly.trace.updates)
        for array, want in zip(got, wanted):
            want = from_numpy(to_numpy(want))
            torch.testing.assert_close(
                from_numpy(array), want, rtol=rtol, atol=atol, equal_nan=True
            )
    return program


def op_types(program):
    return [node.op_type for node in program.model.graph.all_nodes()]
