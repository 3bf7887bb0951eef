"""A pipeline as its parts: the text encoders, the UNet or transformer, and the VAE's halves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import diffusers

from onnxsmith.diagnostics import HubError, Verification
from onnxsmith.exporter import Program
from onnxsmith.hub.diffusers import companions, running
from onnxsmith.hub.diffusers.examples import output_labels, part_for
from onnxsmith.hub.diffusers.methods import DENOISERS, Call, Method, methods_of
from onnxsmith.hub.diffusers.verification import verify_denoising
from onnxsmith.hub.parts import Part, Tensors
from onnxsmith.hub.pretrained import Pretrained, Variant
from onnxsmith.hub.tasks import IMAGE_TO_IMAGE, INPAINTING, TEXT_TO_IMAGE
from onnxsmith.options import Options
from onnxsmith.targets.precisions import NO_CALIBRATION


def split(source: Path, pipeline: diffusers.DiffusionPipeline) -> Pretrained:
    taken, methods = running.parameters_of(pipeline), methods_of(pipeline)
    paints = "prompt" in taken and ("height" in taken or "image" in taken)
    has_denoiser = any(method.component in DENOISERS for method in methods)
    if not paints or not has_denoiser or "num_frames" in taken:
        raise HubError(
            "model-unsupported",
            f"{type(pipeline).__name__} does not paint a picture from a prompt with a UNet or a "
            "transformer, as the pipelines that can be exported do",
            fix="call onnxsmith.export on each of its models, with an example",
        )
    return Pipeline(source, pipeline, running.observe(pipeline, methods))


class Pipeline(Pretrained):
    def __init__(
        self, source: Path, pipeline: diffusers.DiffusionPipeline, calls: dict[Method, list[Call]]
    ) -> None:
        self._source, self._pipeline, self._calls = source, pipeline, calls
        made = [part_for(method, own) for method, own in calls.items()]
        self.parts = [part for part, _ in made]
        self._other_inputs = {part.file: inputs for part, inputs in made}
        self._methods = {part.file: method for part, method in zip(self.parts, calls)}
        taken = running.parameters_of(pipeline)
        if "mask_image" in taken:
            self.task = INPAINTING
        else:
            self.task = IMAGE_TO_IMAGE if "image" in taken else TEXT_TO_IMAGE

    def write_companions(self, folder: Path) -> None:
        companions.write_companions(self._source, self._pipeline, self._calls, folder)

    def export(
        self, folder: Path, variants: Sequence[Options], arguments: Mapping[str, object]
    ) -> Iterator[Variant]:
        options = variants[0]
        unsuited = {
            "the target web": options.target.serves_transformers_js,
            "outputs": options.outputs is not None,
            "skip_padding": options.skip_padding,
            "calibration": options.calibration not in (None, NO_CALIBRATION),
        }
        for name, is_given in unsuited.items():
            if is_given:
                raise HubError("bad-call", f"{name} is not for diffusers pipelines")
        return super().export(folder, variants, arguments)

    def with_data(self, part: Part, options: Options) -> tuple[Options, list[Tensors]]:
        return options, [self._other_inputs[part.file]]

    def check(self, graphs: Mapping[str, Path], options: Options) -> Verification:
        files = {method: graphs[file] for file, method in self._methods.items()}
        return verify_denoising(self._pipeline, self._calls, files, options.tolerance)

    def finish(self, folder: Path, programs: Mapping[str, Program], options: Options) -> None:
        """Consumers need nothing but the configs."""

    def _export_part(
        self, part: Part, folder: Path, options: Options, arguments: Mapping[str, object]
    ) -> Program:
        method = self._methods[part.file]
        labels = output_labels(method, self._calls[method][0])
        return super()._export_part(part, folder, options, {"dynamic_axes": labels, **arguments})
