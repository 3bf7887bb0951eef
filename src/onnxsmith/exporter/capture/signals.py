"""How the tracer unwinds the model's code. These are no Exceptions, so no model catches them."""

from __future__ import annotations

from onnxsmith.diagnostics import OnnxsmithError


class Restart(BaseException):
    """The trace has learnt how to do better, and is to be made again."""


class Abort(BaseException):
    """Carries an error of ours past the model's own `except` clauses."""

    def __init__(self, error: OnnxsmithError) -> None:
        super().__init__(error)
        self.error = error
