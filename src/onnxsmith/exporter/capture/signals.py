"""How the tracer unwinds the model's code. These are no Exceptions, so no model catches them."""

from __future__ import annotations

import enum

from onnxsmith.diagnostics import OnnxsmithError


class Reason(enum.Enum):
    """Why a trace starts again. Each adds to what is known, so restarts come to an end."""

    PATCHED_BUILTIN = "a built-in was replaced by one that keeps sizes symbolic"
    NEW_SCOPE = "a scope was found to hold a branch"
    WIDER_SCOPE = "a branch could not be joined in its scope"
    REWRITTEN = "a function was rewritten, so that each of its statements is a scope"
    GROWING_LIST = "a loop or a branch was found to change the length of a list"
    UNROLLED_LOOP = "a loop of fixed length could not be recorded as a loop"
    PEELED_TRIP = "a loop writes to the tensors of a list that its first trip fills"
    REQUIRED_TRIP = "the model failed on the types that a loop leaves if it makes no trip"
    ORIGINAL_CODE = "the model failed while its code was rewritten"
    PLAIN_NUMBERS = "the model failed on a number that a join had made symbolic"
    PLAIN_BOOLS = "code that tests identity was found after a symbolic bool was given out"
    EXACT_ALIAS = "a write made it matter whether a reshape is a view"
    SHARED_WEIGHTS = "a weight that is written to shares memory with another"
    SPECIAL_CASE = "torch needs a special case of sizes that was skipped"
    AUTOGRAD = "the model takes a gradient"
    LEARNT_AXES = "a dynamic axis turned out to be fixed, or to follow from others"


class Restart(BaseException):
    """The trace has learnt how to do better, and is to be made again."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.value)
        self.reason = reason


class Abort(BaseException):
    """Carries an error of ours past the model's own `except` clauses."""

    def __init__(self, error: OnnxsmithError) -> None:
        super().__init__(error)
        self.error = error
