"""What vision towers do with pictures of several sizes that are packed into one sequence."""

import pytest
import torch
from export_kit import check_export, op_types
from transformers.image_processing_utils import select_best_resolution

import onnxsmith


def packed(*grids):
    return torch.randn(sum(height * width for height, width in grids), 4), torch.tensor(grids)


def check(function):
    examples = packed((2, 4)), packed((4, 2), (2, 2), (6, 4))
    check_export(function, *examples, dynamic_shapes=({0: "patches"}, {0: "pictures"}))


@pytest.mark.parametrize("indexing", ["ij", "xy"])
def test_a_meshgrid_of_sizes_from_data(indexing):
    def placed(patches, grids):
        places = []
        for height, width in grids.tolist():
            grid = torch.meshgrid(torch.arange(height), torch.arange(width), indexing=indexing)
            places.append(torch.stack(grid, -1).flatten(0, 1))
        return patches[:, :2] + torch.cat(places)

    check(placed)


def test_a_list_that_gains_none_for_each_picture():
    def attended(patches, grids):
        outputs, weights = [], []
        for picture in patches.split(grids.prod(1).tolist()):
            outputs.append(picture.softmax(0))
            weights.append(None)
        return torch.cat(outputs) * len(weights), weights[-1] is None and patches

    check(attended)


def test_the_count_of_a_dynamic_shape():
    def is_blank(x):
        return (x == 0).sum((1, 2)) == x.shape[1:].numel()

    other = torch.zeros(3, 5, 7).index_fill(0, torch.tensor(1), 2.0)
    check_export(
        is_blank, (torch.zeros(2, 3, 4),), (other,), dynamic_shapes=({0: "n", 1: "h", 2: "w"},)
    )


def test_a_list_of_one_item_for_each_picture():
    def with_defaults(patches, grids):
        details = [None] * len(grids)
        rows = []
        for index in range(len(grids)):
            rows.append(patches[index] if details[index] is None else details[index])
        return torch.stack(rows), torch.stack([patches[0]] * len(grids))

    check(with_defaults)


def test_a_scaled_size_that_is_rounded_to_digits():
    def cropped(patches, grids):
        height, width = grids[0].tolist()
        return patches[: int(round(height * (0.3 / width) / 0.1, 7))]

    check(cropped)


def test_each_picture_is_resized():
    def halved(patches, grids):
        pictures = []
        for picture, (height, width) in zip(patches.split(grids.prod(1).tolist()), grids):
            planes = picture.view(1, height, width, 4).permute(0, 3, 1, 2)
            size = height // 2, width // 2
            smaller = torch.nn.functional.interpolate(planes, size=size, mode="bilinear")
            pictures.append(smaller.permute(0, 2, 3, 1).reshape(-1, 4))
        return torch.cat(pictures)

    check(halved)
    axes = {0: "patches"}, {0: "pictures"}
    assert onnxsmith.export(halved, packed((2, 4)), dynamic_shapes=axes).verification.compared


def test_a_search_through_a_table_of_resolutions():
    choices = [[height, width] for height in range(2, 14, 2) for width in range(2, 14, 2)]

    def best(size):
        return torch.tensor(select_best_resolution(size.tolist(), choices))

    sizes = [(torch.tensor(size),) for size in [(3, 5), (9, 3), (4, 4), (1, 7), (20, 13)]]
    assert "Loop" in op_types(check_export(best, *sizes))
