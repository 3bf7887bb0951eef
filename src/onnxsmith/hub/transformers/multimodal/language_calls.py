"""The call that reaches a multimodal model's language model, which is where the model is split."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from onnxsmith.diagnostics import HubError
from onnxsmith.exporter.frontend import isolated, leaves
from onnxsmith.hub.parts import Tensors
from onnxsmith.verifier.embedding import EMBEDS

Arguments = dict[str, Any]
_CACHES = ("cache", "past_key_values")
# Positions are an input of the decoder, and the pictures may have changed neither ids nor cache.
_NOT_COMPARED = (*_CACHES, EMBEDS, "input_ids", "position_ids")


@dataclass
class LanguageCall:
    module: PreTrainedModel
    arguments: Arguments
    result: ModelOutput

    @property
    def gives_logits(self) -> bool:
        return "logits" in self.result

    def arguments_in(self, run: Callable[[], object]) -> Arguments:
        """What the module is given during `run`. It does not compute, and hands on its input."""
        found: Arguments = {}

        def forward(*_: object, **arguments: Any) -> ModelOutput:
            if arguments.get(EMBEDS) is None:  # it is left to look the tokens up itself
                arguments[EMBEDS] = self.module.get_input_embeddings()(arguments["input_ids"])
            found.update(arguments)
            return type(self.result)(**{next(iter(self.result)): arguments[EMBEDS]})

        self.module.forward = forward
        try:
            run()
        finally:
            del self.module.forward
        return found

    @contextmanager
    def given(self, replacements: Arguments) -> Iterator[None]:
        """Within the block, the module gets these arguments in place of its caller's."""

        def replace(_: object, args: object, kwargs: Arguments) -> tuple[Any, Arguments]:
            no_ids = {"input_ids": None} if "input_ids" in kwargs else {}
            return args, kwargs | no_ids | replacements

        with self.module.register_forward_pre_hook(replace, with_kwargs=True):
            yield

    def differences(self, others: Arguments) -> list[str]:
        """The module's parameters for which `others` lack the tensors of this call."""
        taken = inspect.signature(self.module.forward).parameters
        names = (name for name in self.arguments if name in taken and name not in _NOT_COMPARED)
        return [x for x in names if not _has_tensors_of(others.get(x), self.arguments[x])]


def observe(model: PreTrainedModel, inputs: Tensors) -> LanguageCall:
    """The outermost call with a cache and the prompt's embeddings, in transformers' `generate`."""
    calls: list[LanguageCall] = []

    def note(module: PreTrainedModel, _: object, arguments: Arguments, result: ModelOutput) -> None:
        embeds = arguments.get(EMBEDS)
        is_of_prompt = embeds is not None and embeds.shape[:2] == inputs["input_ids"].shape
        if is_of_prompt and module is not model and any(name in arguments for name in _CACHES):
            calls.append(LanguageCall(module, arguments, result))

    with ExitStack() as stack, isolated(), torch.no_grad():
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
        model.generate(**inputs, max_new_tokens=1, do_sample=False, num_beams=1)
    if not calls:
        raise not_split("its language model does not read them as embeddings of the prompt")
    return calls[-1]


def not_split(reason: str) -> HubError:
    return HubError(
        "model-unsupported",
        f"the model cannot be exported with its pictures or sounds: {reason}",
        fix="for its text part alone, use the task text-generation",
    )


def tensors_in(argument: object) -> Mapping[tuple[object, ...], torch.Tensor]:
    return {path: leaf for path, leaf in leaves(argument) if isinstance(leaf, torch.Tensor)}


def _has_tensors_of(argument: object, wanted: object) -> bool:
    found = tensors_in(argument)
    return all(path in found and found[path].equal(x) for path, x in tensors_in(wanted).items())
