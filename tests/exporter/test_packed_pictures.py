"""What vision towers do with pictures of several sizes that are packed into one sequence."""

import pytest
import torch
from export_kit import check_export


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
