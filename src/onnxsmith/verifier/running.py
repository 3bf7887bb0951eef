"""Running a model as its users do, but for its random numbers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnxsmith import ir, ops
from onnxsmith.ir import Model
from onnxsmith.verifier.mapping import mapped_session
from onnxsmith.verifier.randomness import with_fixed_noise
from onnxsmith.verifier.trials import Feeds

# A default session holds a copy of the weights, and for a while several.
DEFAULT_SESSION_BYTES = 2**30
NO_DEFAULT_SESSION = "not in a default session: the runtime's rewrites were off, to save memory"


def fits_default_session(*models: Model) -> bool:
    return all(ir.summarize(model)["weight_bytes"] <= DEFAULT_SESSION_BYTES for model in models)


class Runtime:
    """A model, or the `file` that holds it, in a session that is a default one if `optimize`.

    The attribute `model` is what gives the results: if the model is random, a copy that is not.
    """

    def __init__(
        self, model: Model, optimize: bool, file: Path | None = None, provider: str | None = None
    ) -> None:
        self._provider = provider
        self._given, self._file, self.optimize = model, file, optimize
        self.model = with_fixed_noise(model)
        self._sessions: list[ops.Session] = []
        self.notes = [] if optimize else [NO_DEFAULT_SESSION]
        if self.model is not model:
            self.notes.append("with the same random numbers on both sides")

    def load(self) -> None:
        if self._sessions:
            return
        if self._file:
            sessions = [mapped_session(self._file, self.optimize, self._provider)]
        else:
            sessions = [ops.Session(self._given, optimize=self.optimize, provider=self._provider)]
        if self.model is not self._given:
            sessions.append(
                ops.Session(self.model, optimize=self.optimize, provider=self._provider)
            )
        self._sessions = sessions

    def release(self) -> None:
        self._sessions = []

    def run(self, feeds: Feeds) -> list[Any]:
        """The results. A random model is run as it is too, which must not fail."""
        self.load()
        return [session.run(feeds) for session in self._sessions][-1]

    def run_fixed(self, feeds: Feeds) -> list[Any]:
        self.load()
        return self._sessions[-1].run(feeds)
