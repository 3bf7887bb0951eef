"""What a library's front end does: detect its folders, load one, and give its parts and a check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.adapters.config import Adapter
from onnxsmith.hub.fetching import Source

if TYPE_CHECKING:
    from onnxsmith.hub.pretrained import Pretrained


@dataclass(frozen=True)
class Request:
    """What the user asked for, as far as it decides how a model is loaded and split."""

    tasks: Sequence[str] = ()  # those that the user's name for the task can mean
    trust_remote_code: bool = False
    stream: bool | None = None
    widen: bool = False  # whether streamed 16-bit weights are stored as float32
    last_logits: bool = False
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    adapter: Adapter | None = None  # to merge into the model
    whole_caches: bool = False  # whether a layer with a sliding window keeps every position

    def require_no_last_logits(self, task: str) -> None:
        if self.last_logits:
            message = f"last_logits is for models that generate, and this one does {task}"
            raise HubError("bad-call", message)


class FrontEnd(Protocol):
    """The package for one library. It imports that library only in `load`."""

    def detect(self, source: Source, request: Request) -> bool:
        """Whether the model is this library's, by its files."""

    def load(self, source: Source, request: Request) -> AbstractContextManager[Pretrained]:
        """The model. Its files stay open, and its library quiet, until the block ends."""
