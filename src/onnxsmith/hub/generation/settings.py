"""The settings of greedy generation. Transformers' own processors apply them to the logits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import GenerationConfig

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import reading
from onnxsmith.hub.quiet import quietly
from onnxsmith.ir.tensors import Array


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HONORED = _names("""
    bos_token_id eos_token_id pad_token_id decoder_start_token_id forced_bos_token_id
    forced_eos_token_id suppress_tokens begin_suppress_tokens bad_words_ids sequence_bias
    repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    min_length min_new_tokens exponential_decay_length_penalty remove_invalid_values
    watermarking_config stop_strings
""")
_WHISPER = _names("language task forced_decoder_ids return_timestamps no_speech_threshold")
# These leave the tokens of a greedy search of `max_new_tokens` steps as they are.
_WITHOUT_EFFECT = _names("""
    do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff
    num_beams num_beam_groups num_return_sequences early_stopping length_penalty diversity_penalty
    max_length max_new_tokens renormalize_logits low_memory prefill_chunk_size
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
    continuous_batching_config output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate transformers_version use_mtp speculation_type num_assistant_tokens
    num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
    max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
""")
# The value that switches a setting off, besides None.
_OFF = {
    "do_sample": False,
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "is_assistant": False,
    "return_timestamps": False,
}


def read_settings(folder: Path, given: Mapping[str, object], is_whisper: bool) -> GenerationConfig:
    """The folder's settings, with the caller's over them. Any that would be ignored is refused."""
    with quietly(), reading(folder):
        if (folder / "generation_config.json").is_file():
            settings = GenerationConfig.from_pretrained(folder)
        else:
            settings = GenerationConfig.from_pretrained(
                folder, config_file_name="config.json", _from_model_config=True
            )
    known = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    honored = _HONORED
    if is_whisper:
        known |= _WHISPER
        honored |= {"language", "task", "forced_decoder_ids"}
    for name, value in given.items():
        if name not in known:
            raise HubError("bad-call", f"generate has no setting {name} for this model")
        setattr(settings, name, value)
    for name in sorted(((known - _WITHOUT_EFFECT) | given.keys()) - honored):
        if getattr(settings, name, None) not in (None, _OFF.get(name)):
            raise _unsupported(name, getattr(settings, name))
    if settings.cache_implementation == "quantized":
        raise _unsupported("cache_implementation", "quantized")
    return settings


def _unsupported(name: str, value: object) -> HubError:
    message = f"generate is a plain greedy search, and cannot follow {name}={value!r}"
    return HubError("generation-unsupported", message, fix=f"pass {name}=None")


def end_tokens(settings: GenerationConfig) -> list[int]:
    return [] if settings.eos_token_id is None else np.ravel(settings.eos_token_id).tolist()


class TokenChooser:
    """Picks each row's next token, and tells which rows have ended.

    `prompt` holds the decoder's tokens before the first new one, and `mask` is its mask. `source`
    is the model's `input_ids`, if it has those.
    """

    def __init__(
        self,
        settings: GenerationConfig,
        prompt: Array,
        mask: Array,
        source: Array | None,
        count: int,
        tokenizer: transformers.PreTrainedTokenizerBase | None,
    ) -> None:
        self._settings, self._ends = settings, end_tokens(settings)
        self._start, self._count = prompt.shape[1], count
        self._padding_lengths = torch.from_numpy(mask.astype(bool).argmax(1))
        self._source = None if source is None else torch.tensor(source, dtype=torch.long)
        self._processors: transformers.LogitsProcessorList | None = None
        self._stop_strings = None
        if settings.stop_strings:
            with _applying_settings():
                self._stop_strings = transformers.StopStringCriteria(
                    tokenizer, settings.stop_strings
                )

    def choose(self, tokens: Array, logits: Array) -> Array:
        with _applying_settings():
            if self._processors is None:
                self._processors = transformers.LogitsProcessorList(self._listed(logits.shape[-1]))
            scores = self._processors(torch.from_numpy(tokens), torch.tensor(logits))
        return scores.argmax(-1).numpy()

    def have_ended(self, tokens: Array) -> Array:
        ended = np.isin(tokens[:, -1], self._ends)
        if self._stop_strings is not None:
            ended |= self._stop_strings(torch.from_numpy(tokens), None).numpy()
        return ended

    def _listed(self, vocabulary_size: int) -> Iterator[transformers.LogitsProcessor]:
        """In the order in which transformers applies them."""
        settings, ends, start, source = self._settings, self._ends, self._start, self._source
        if settings.sequence_bias:
            yield transformers.SequenceBiasLogitsProcessor(settings.sequence_bias)
        if (penalty := settings.encoder_repetition_penalty) not in (None, 1) and source is not None:
            yield transformers.EncoderRepetitionPenaltyLogitsProcessor(penalty, source)
        if (penalty := settings.repetition_penalty) not in (None, 1):
            yield transformers.RepetitionPenaltyLogitsProcessor(penalty, self._padding_lengths)
        if size := settings.no_repeat_ngram_size:
            yield transformers.NoRepeatNGramLogitsProcessor(size)
        if (size := settings.encoder_no_repeat_ngram_size) and source is not None:
            yield transformers.EncoderNoRepeatNGramLogitsProcessor(size, source)
        if settings.bad_words_ids:
            yield transformers.NoBadWordsLogitsProcessor(settings.bad_words_ids, ends or None)
        shortest = settings.min_length
        if settings.min_new_tokens is not None:
            shortest = start + settings.min_new_tokens
        if shortest and ends:
            yield transformers.MinLengthLogitsProcessor(shortest, ends)
        if (token := settings.forced_bos_token_id) is not None:
            yield transformers.ForcedBOSTokenLogitsProcessor(token)
        if (token := settings.forced_eos_token_id) is not None:
            yield transformers.ForcedEOSTokenLogitsProcessor(start + self._count, token)
        if settings.remove_invalid_values:
            yield transformers.InfNanRemoveLogitsProcessor()
        if decay := settings.exponential_decay_length_penalty:
            yield transformers.ExponentialDecayLengthPenalty(decay, ends, start)
        if tokens := settings.suppress_tokens:
            yield transformers.SuppressTokensLogitsProcessor(tokens)
        if tokens := settings.begin_suppress_tokens:
            is_first_forced = start == 1 and settings.forced_bos_token_id is not None
            first_free = start + 1 if is_first_forced else start
            yield transformers.SuppressTokensAtBeginLogitsProcessor(tokens, first_free)
        if watermark := settings.watermarking_config:
            yield watermark.construct_processor(vocabulary_size, "cpu")


@contextmanager
def _applying_settings() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise HubError("bad-call", f"a generation setting is wrong: {error}") from error
