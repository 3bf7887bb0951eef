"""Small detectors and a sliding window, with all their Python around the network."""

import copy

import onnxruntime
import pytest
import torch
from export_kit import tensors_in
from monai.inferers import SlidingWindowInferer
from torch import nn
from torchvision.models.detection import MaskRCNN, faster_rcnn, keypoint_rcnn, mask_rcnn, rpn
from torchvision.ops import MultiScaleRoIAlign

import onnxsmith


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compared(path, model, x, tolerance=1e-4):
    """The model's results, once the file has given the same in a default session."""
    session = onnxruntime.InferenceSession(path)
    got = session.run(None, {session.get_inputs()[0].name: tensors_in(x)[0].numpy()})
    with torch.no_grad():
        wanted = model(x)
    arrays = [torch.from_numpy(array) for array in got]
    torch.testing.assert_close(arrays, tensors_in(wanted), rtol=tolerance, atol=tolerance)
    return wanted


class Pyramid(nn.Module):
    out_channels = 4

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 4, 2, 2)

    def forward(self, x):
        return {"fine": (fine := self.fine(x)), "coarse": self.coarse(fine)}


def rcnn():
    """Faster R-CNN with the heads of both Mask and Keypoint R-CNN. Dark images have no objects."""

    def pool(size):
        return MultiScaleRoIAlign(["fine", "coarse"], size, 2, canonical_scale=32)

    model = MaskRCNN(
        Pyramid(),
        min_size=64,
        max_size=96,
        image_mean=[0.0] * 3,
        rpn_anchor_generator=rpn.AnchorGenerator(((16,), (32,)), ((0.5, 1.0),) * 2),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=pool(2),
        box_head=faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
        box_score_thresh=0.34,
        box_detections_per_img=5,
        mask_roi_pool=pool(4),
        mask_head=mask_rcnn.MaskRCNNHeads(4, (4,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(4, 4, 3),
    )
    heads = model.roi_heads
    heads.keypoint_roi_pool = pool(4)
    heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(4, (4,))
    heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(4, 3)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
    heads.box_predictor.cls_score.weight.data *= 10
    return model.eval()


def test_rcnn_that_was_never_run(tmp_path):
    model, path = rcnn(), tmp_path / "rcnn.onnx"
    shapes = ([{1: "height", 2: "width"}],)
    program = onnxsmith.export(model, ([torch.rand(3, 50, 70)],), path, dynamic_shapes=shapes)
    assert program.verification
    for sizes in [(90, 41), (33, 120)]:
        (found,) = compared(path, copy.deepcopy(model), [torch.rand(3, *sizes)])
        assert len(found["boxes"]) > 1
    (found,) = compared(path, model, [torch.zeros(3, 40, 40)])
    assert len(found["boxes"]) == 0


SMALL_RTDETR = """
nc: 3
backbone:
  - [-1, 1, Conv, [8, 3, 4]]
  - [-1, 1, HGBlock, [8, 16, 3]]
  - [-1, 1, Conv, [16, 3, 2]]
head:
  - [-1, 1, AIFI, [32, 2]]
  - [[1, 3], 1, RTDETRDecoder, [nc, 16, 10, 2, 2, 2, 32]]
"""


@pytest.fixture
def ultralytics(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    import ultralytics  # which reads those as it is imported

    return ultralytics


def exported_by_ultralytics(detector, monkeypatch, **options):
    """The file, and the module that the library gave to `torch.onnx.export`."""
    for layer in detector.model.modules():  # or else the signal dies out, and all scores tie
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        detector.model.train()(torch.rand(4, 3, 96, 96))
    detector.model.eval()
    given = []
    with onnxsmith.replace_torch_onnx() as programs, monkeypatch.context() as patches:
        export = torch.onnx.export

        def watched(model, *args, **kwargs):
            given.append(model)
            return export(model, *args, **kwargs)

        patches.setattr(torch.onnx, "export", watched)
        path = detector.export(format="onnx", dynamic=True, simplify=False, imgsz=96, **options)
    assert programs[0].verification
    return path, given[0]


def test_yolo_with_suppression(ultralytics, monkeypatch):
    options = {"nms": True, "conf": 0.003, "batch": 2, "max_det": 5}
    path, model = exported_by_ultralytics(ultralytics.YOLO("yolo11n.yaml"), monkeypatch, **options)
    for sizes in [(1, 3, 64, 160), (3, 3, 128, 96)]:
        scores = compared(path, model, torch.rand(sizes), 1e-3)[..., 4]
        assert (scores > 0).all()


def test_rtdetr(ultralytics, monkeypatch, tmp_path):
    (tmp_path / "small-rtdetr.yaml").write_text(SMALL_RTDETR)
    path, model = exported_by_ultralytics(ultralytics.RTDETR("small-rtdetr.yaml"), monkeypatch)
    for sizes in [(1, 3, 64, 160), (3, 3, 128, 96)]:
        scores = compared(path, model, torch.rand(sizes))[..., 4]
        assert scores.unique().numel() == scores.numel()


@pytest.mark.filterwarnings("ignore:.*no input was found")
def test_sliding_window(tmp_path):
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = nn.Conv2d(1, 2, 3, padding=1)
            self.inferer = SlidingWindowInferer((8, 8), mode="gaussian")

        def forward(self, x):
            return self.inferer(x, self.network)

    model, path = Segmenter().eval(), tmp_path / "windows.onnx"
    shapes = ({0: "batch", 2: "height"},)
    onnxsmith.export(model, (torch.rand(2, 1, 14, 17),), path, dynamic_shapes=shapes)
    for batch, height in [(1, 8), (3, 5), (1, 31)]:
        compared(path, model, torch.rand(batch, 1, height, 17))
