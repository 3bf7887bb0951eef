"""Reporting all the operators that have no ONNX form, at once."""

from __future__ import annotations

from collections.abc import Iterable

from onnxsmith.diagnostics import Diagnostic, Level, OnnxsmithError, UnsupportedOperatorError
from onnxsmith.exporter.torch_internals import OpOverload, schema_of
from onnxsmith.exporter.trace.entries import Entry, OpCall


def refuse_unsupported(calls: Iterable[Entry]) -> None:
    groups: dict[OpOverload, list[OpCall]] = {}
    for call in calls:
        if call.refusal and isinstance(call, OpCall):
            written = call.origin.op if isinstance(call.origin.op, OpOverload) else call.operator
            groups.setdefault(written, []).append(call)
    if groups:
        first, *more = (_diagnostic(*group) for group in groups.items())
        raise UnsupportedOperatorError(
            first.code,
            first.message,
            location=first.location,
            module_path=first.module_path,
            fix=first.fix,
            node=next(iter(groups.values()))[0],
            more=more,
        ) from None


def _diagnostic(operator: OpOverload, calls: list[OpCall]) -> Diagnostic:
    call, code, refusal = calls[0], "unsupported-operator", calls[0].refusal
    arguments = (a.name for a in schema_of(operator).arguments if not a.keyword_only)
    names = ", ".join(["x" if name == "self" else name for name in arguments])
    fix: str | None = (
        f"custom_translation_table={{torch.ops.{operator}: lambda {names}: op.Identity(...)}}"
    )
    reason = str(refusal)
    if isinstance(refusal, OnnxsmithError):
        reason = refusal.diagnostics[0].message
        if refusal.code == "opset-too-low":
            code, fix = refusal.code, refusal.diagnostics[0].fix
    if call.operator is not operator:
        reason = f"it needs {call.operator}, and {reason}"
    uses = "1 call" if len(calls) == 1 else f"{len(calls)} calls"
    message = f"{operator} ({uses}) cannot be exported: {reason}"
    return Diagnostic(
        code, Level.ERROR, message, call.origin.location, call.origin.module_path, fix
    )
