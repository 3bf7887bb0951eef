"""The loop of `generate`: the tokens that transformers' greedy search gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import transformers

from onnxsmith import ops
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import read_json, reading
from onnxsmith.hub.generation import media, whisper
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.hub.generation.settings import TokenChooser, end_tokens, read_settings
from onnxsmith.hub.layout import Graphs
from onnxsmith.hub.quiet import quietly
from onnxsmith.ir.tensors import Array


class GreedySearch:
    def __init__(
        self, folder: Path, graphs: Graphs, given: Mapping[str, object], trust_remote_code: bool
    ) -> None:
        self._folder, self._trust_remote_code = folder, trust_remote_code
        self._graphs, self._has_encoder = graphs, graphs.encoder is not None
        config = read_json(folder / "config.json")
        self._is_whisper = self._has_encoder and config.get("model_type") == "whisper"
        self._is_donut = "donut" in config.get("encoder", {}).get("model_type", "")
        self._settings = read_settings(folder, given, self._is_whisper)
        if self._is_whisper and getattr(self._settings, "forced_decoder_ids", None) is None:
            self._settings.forced_decoder_ids = config.get("forced_decoder_ids")

    def continue_texts(self, texts: list[str], count: int) -> list[str]:
        tokenizer = self._load_tokenizer()
        side = "right" if self._has_encoder else "left"
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="np")
        tokens = self.continue_tokens(dict(batch), count)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def continue_prompts(
        self,
        texts: list[str],
        images: Sequence[Sequence[media.Medium]],
        sounds: Sequence[Sequence[media.Medium]],
        count: int,
    ) -> list[str]:
        """Each text has its own pictures and sounds."""
        with quietly(), reading(self._folder):
            processor = transformers.AutoProcessor.from_pretrained(
                self._folder, trust_remote_code=self._trust_remote_code
            )
        files = " ".join(file.stem for file in self._graphs.embedders)
        for what, given, file in (("pictures", images, "vision"), ("sounds", sounds, "audio")):
            if any(map(len, given)) and file not in files:
                raise HubError("bad-call", f"the exported model takes no {what}")
        prompts = [media.read_prompt(processor, *row) for row in zip(texts, images, sounds)]
        try:
            with quietly():
                inputs = media.processed(processor, prompts)
        except (ValueError, TypeError, IndexError, StopIteration) as error:
            raise HubError("bad-call", f"the processor refuses the prompt: {error!r}") from error
        tokens = self.continue_tokens({name: x.numpy() for name, x in inputs.items()}, count)
        return processor.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def continue_tokens(self, inputs: dict[str, Array], count: int) -> Array:
        decoding, settings = self._start(inputs), self._settings
        if self._has_encoder:
            tokens = self._decoder_prompt(decoding, inputs)
            mask = np.ones_like(tokens)
        else:
            tokens, mask = self._prompt(decoding.takes_padding, inputs)
        tokenizer = self._load_tokenizer() if settings.stop_strings else None
        chooser = TokenChooser(settings, tokens, mask, inputs.get("input_ids"), count, tokenizer)
        ends, padding = end_tokens(settings), settings.pad_token_id
        if padding is None:
            padding = ends[0] if ends else 0
        start, done = tokens.shape[1], np.zeros(len(tokens), bool)
        while tokens.shape[1] < start + count and not done.all():
            logits = decoding.step(tokens[:, decoding.length :], mask[:, decoding.length :])
            chosen = np.where(done, padding, chooser.choose(tokens, logits))[:, None]
            tokens, mask = np.hstack([tokens, chosen]), np.hstack([mask, np.ones_like(chosen)])
            done |= chooser.have_ended(tokens)
        return tokens[:, start:]

    def _start(self, inputs: dict[str, Array]) -> Decoding:
        sessions = {file: ops.Session(file, optimize=True) for file in self._graphs.files}
        if not self._has_encoder:
            media.require_read(inputs, [x for each in sessions.values() for x in each.input_names])
        if self._graphs.embedders:
            inputs = self._for_embedders(inputs, sessions[self._graphs.decoder])
        return Decoding(self._graphs, inputs, sessions.__getitem__)

    def _for_embedders(self, inputs: dict[str, Array], decoder: ops.Session) -> dict[str, Array]:
        with quietly(), reading(self._folder):
            config = transformers.AutoConfig.from_pretrained(
                self._folder, trust_remote_code=self._trust_remote_code
            )
        ids, mask = self._prompt(True, inputs)
        has_axes = "position_ids" in decoder.input_names
        has_axes = has_axes and len(decoder.tensor_input("position_ids")[1]) > 2
        arrays = {
            name: x.astype(np.float32) if x.dtype == float else x for name, x in inputs.items()
        }
        return media.completed(
            config, arrays | {"input_ids": ids, "attention_mask": mask}, has_axes
        )

    def _prompt(self, takes_padding: bool, inputs: dict[str, Array]) -> tuple[Array, Array]:
        if "input_ids" not in inputs:
            raise HubError("bad-call", "the inputs lack input_ids")
        ids, mask = inputs["input_ids"].astype(np.int64), inputs.get("attention_mask")
        if mask is None:
            padding = self._settings.pad_token_id
            is_told_apart = takes_padding and padding not in end_tokens(self._settings)
            mask = ids != padding if is_told_apart else np.ones_like(ids)
        if not ids.size or not mask[:, -1].all():
            raise HubError("bad-call", "each prompt must have a token, and any padding on the left")
        if not mask.all() and not takes_padding:
            raise HubError("bad-call", "this model has no attention_mask, so it takes no padding")
        return ids, mask.astype(np.int64)

    def _decoder_prompt(self, decoding: Decoding, inputs: dict[str, Array]) -> Array:
        """The tokens that the decoder's text starts with. `decoding` may have taken the first."""
        if not np.all(inputs.get("decoder_attention_mask", 1)):
            raise HubError("bad-call", "the decoder has no decoder_attention_mask to hide padding")
        settings, given = self._settings, inputs.get("decoder_input_ids")
        start = settings.decoder_start_token_id
        start = settings.bos_token_id if start is None else start
        if given is not None and (start is None or self._is_whisper or self._is_donut):
            return given.astype(np.int64)
        if start is None:
            fix = "pass decoder_input_ids"
            raise HubError("bad-call", "the model names no first token", fix=fix)
        rows = len(next(iter(inputs.values())))
        if np.size(start) not in (1, rows):
            raise HubError("bad-call", f"decoder_start_token_id needs 1 token or {rows}")
        starts = np.full(rows, start, np.int64)[:, None]
        if self._is_whisper:
            opening = whisper.opening_tokens(settings, starts, lambda: decoding.step(starts))
            return opening.astype(np.int64)
        if given is None:
            return starts
        lacks_start = (given[:, :1] != starts).all()
        return np.hstack([starts, given]) if lacks_start else given.astype(np.int64)

    def _load_tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        with quietly(), reading(self._folder):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._folder, trust_remote_code=self._trust_remote_code
            )
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer
