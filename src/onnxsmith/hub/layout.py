"""The names of the graphs in an exported folder. They are those that its consumers look for."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnxsmith.diagnostics import HubError
from onnxsmith.options import DataFile, Options

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"
DECODER_OF_VERSION_1 = "decoder_model.onnx"
VISION_ENCODER, AUDIO_ENCODER = "vision_encoder.onnx", "audio_encoder.onnx"
EMBEDDING = "embed_tokens.onnx"
FLOAT = "fp32"
WEB_CONFIG_KEY = "transformers.js_config"
# One file holds 2 GiB at most, graph and all. So does an array in a browser.
_MOST_FILE_BYTES = 2 * 10**9


class WebName(NamedTuple):
    """What transformers.js calls a precision: in its option `dtype`, and in a file's name."""

    dtype: str
    suffix: str


WEB_NAMES = {
    FLOAT: WebName("fp32", ""),
    "fp16": WebName("fp16", "_fp16"),
    "int8": WebName("q8", "_quantized"),
    "int4": WebName("q4", "_q4"),
}


class Graphs(NamedTuple):
    """The files of a model that generates."""

    encoder: Path | None
    decoder: Path
    embedders: tuple[Path, ...] = ()  # the encoders of pictures and sounds, and the embedding

    @property
    def files(self) -> list[Path]:
        """In the order in which they run."""
        return [*filter(None, [self.encoder]), *self.embedders, self.decoder]

    @classmethod
    def of(cls, files: Sequence[Path]) -> Graphs:
        *others, decoder = files
        if len(others) > 1:
            return cls(None, decoder, tuple(others))
        return cls(others[0] if others else None, decoder)


def graph_name(part: str, options: Options) -> str:
    """The path within the folder for the part of that name."""
    if not options.target.serves_transformers_js:
        return part
    return _web_name(part, options.precision or FLOAT)


def data_file(name: str, options: Options) -> DataFile | bool:
    """Where the weights of the graph at `name` go, if they are too large for it or asked to."""
    if options.external_data is False:
        return False
    return DataFile(
        f"{Path(name).name}_data",
        above_bytes=0 if options.external_data else _MOST_FILE_BYTES,
        max_shard_bytes=_MOST_FILE_BYTES if options.target.serves_transformers_js else None,
    )


def repeat_in_subfolder(folder: Path) -> None:
    """On a hub, sentence-transformers looks for the graph only in `onnx/`."""
    (subfolder := folder / "onnx").mkdir()
    try:
        os.link(folder / MODEL, subfolder / MODEL)
    except OSError:  # a file system without hard links
        shutil.copyfile(folder / MODEL, subfolder / MODEL)
    if (data := folder / f"{MODEL}_data").is_file():
        shutil.copyfile(data, subfolder / data.name)  # onnx refuses data with a second link


def find_graphs(folder: Path, precision: str | None = None) -> Graphs:
    """Of several precisions in one folder, the default is the one with the most bits."""
    layouts = [[MODEL], [ENCODER, DECODER], [ENCODER, DECODER_OF_VERSION_1]]
    for encoders in ([VISION_ENCODER, AUDIO_ENCODER], [VISION_ENCODER], [AUDIO_ENCODER]):
        layouts.append([*encoders, EMBEDDING, DECODER])
    candidates = [] if precision else list(layouts)
    for each in WEB_NAMES:
        if precision in (None, each):
            candidates += [[_web_name(name, each) for name in names] for names in layouts]
    for names in candidates:
        if all((folder / name).is_file() for name in names):
            return Graphs.of([folder / name for name in names])
    wanted = f"{precision} model of the target web" if precision else "exported model"
    raise HubError("model-not-found", f"{folder} holds no {wanted}")


def _web_name(part: str, precision: str) -> str:
    return f"onnx/{Path(part).stem}{WEB_NAMES[precision].suffix}.onnx"
