import pytest
import torch
from hub_kit import BART, assert_same, padded_batch, run, saved
from parts_kit import FASTSPEECH, VITS, VOCODER

from onnxsmith import opset20 as op
from onnxsmith.diagnostics import HubError, VerificationError
from onnxsmith.hub import export_pretrained

aten = torch.ops.aten
TEXTS = padded_batch(False)


def test_each_speaker_has_a_waveform_of_its_own_length(tmp_path):
    quiet = {"noise_scale": 0.0, "noise_scale_duration": 0.0}
    voices = {"num_speakers": 3, "speaker_embedding_size": 4}
    model = saved(tmp_path / "in", "VitsModel", **VITS | quiet | voices)
    export_pretrained(tmp_path / "in", tmp_path, task="text-to-speech")
    lengths = set()
    for speaker in range(3):
        got = run(tmp_path / "model.onnx", TEXTS | {"speaker_id": torch.tensor([speaker])})
        assert_same(got, dict(model(**TEXTS, speaker_id=speaker)))
        lengths.add(tuple(got["sequence_lengths"].tolist()))
    assert len(lengths) > 1


def test_the_file_draws_noise_as_the_model_does(tmp_path):
    model = saved(tmp_path / "in", "VitsModel", **VITS).requires_grad_(False)
    (program,) = export_pretrained(tmp_path / "in", tmp_path, target="web").programs.values()
    assert program.verification and "same random numbers" in str(program.verification)
    repeated = {name: x[:1].repeat(4000, 1) for name, x in TEXTS.items()}
    got, wanted = run(tmp_path / "onnx/model.onnx", repeated), model(**repeated)
    for values in (lambda x: x["sequence_lengths"].float(), lambda x: x["spectrogram"][:, 0, 0]):
        quartiles = [values(x).quantile(torch.tensor([0.25, 0.5, 0.75])) for x in (got, wanted)]
        spread = float(quartiles[1][2] - quartiles[1][0])
        assert spread > 0
        torch.testing.assert_close(*quartiles, rtol=0, atol=spread / 3)


@pytest.mark.parametrize(
    "table",
    [{aten.ceil.default: lambda x: op.Floor(x)}, {aten.tanh.default: lambda x: op.Softsign(x)}],
    ids=["in the length", "after the noise"],
)
def test_a_fault_behind_the_noise_is_found(tmp_path, table):
    saved(tmp_path / "in", "VitsModel", **VITS)
    with pytest.raises(VerificationError):
        export_pretrained(
            tmp_path / "in", tmp_path, custom_translation_table=table, artifacts_dir=tmp_path
        )


def test_a_spectrogram_goes_on_to_a_vocoder(tmp_path):
    voices = {"num_speakers": 3, "num_languages": 2, "speaker_embed_dim": 5}
    model = saved(tmp_path / "in", "FastSpeech2ConformerModel", **FASTSPEECH | voices)
    model.duration_predictor.linear.weight.data /= 4  # or a token lasts thousands of frames
    model.duration_predictor.linear.bias.data.fill_(1)
    model.save_pretrained(tmp_path / "in")
    vocoder = saved(tmp_path / "vocoder", "FastSpeech2ConformerHifiGan", **VOCODER)
    export_pretrained(tmp_path / "in", tmp_path / "first")
    export_pretrained(tmp_path / "vocoder", tmp_path / "second")
    inputs = TEXTS | {"speaker_ids": torch.tensor([2, 0, 1]), "lang_ids": torch.tensor([0, 1, 1])}
    inputs["speaker_embedding"] = torch.randn(3, 5)
    got = run(tmp_path / "second/model.onnx", run(tmp_path / "first/model.onnx", inputs))
    assert_same(got, {"waveform": vocoder(model(**inputs).spectrogram)})


def test_a_model_that_speaks_step_by_step_is_refused(tmp_path):
    narrow = {"speech_decoder_prenet_units": 4, "speech_decoder_postnet_units": 4}
    saved(tmp_path, "SpeechT5ForTextToSpeech", **BART, **narrow, hidden_size=16)
    with pytest.raises(HubError, match="step by step"):
        export_pretrained(tmp_path, tmp_path / "out")
