"""The grids of scales that checkpoints store, and the values that a layer refuses as scales."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from fp8mm.torch import Experts, Linear  # noqa: E402
from fp8mm.torch._formats.scales import ROWS, WHOLE, exact_block, read_grid  # noqa: E402

SHAPE = 2, 300, 200


def grid_of(block):
    counts = [-(-size // (side or size)) for size, side in zip(SHAPE[1:], block, strict=True)]
    values = 1 + torch.rand(2, *counts, generator=torch.Generator().manual_seed(0))
    return read_grid("scale", values, SHAPE, [block], "")


def elements(grid):
    return grid.combine(torch.mul, torch.ones(grid.shape), torch.float32)


def test_a_grid_fits_a_block_exactly_if_no_element_changes_its_scale():
    blocks = [WHOLE, ROWS, (None, 1), (1, 32), (1, 128), (64, 64), (128, 128), (256, 128), (192, 256)]
    for first, second in itertools.product(blocks, repeat=2):
        grid = grid_of(first)
        rows, columns = (torch.arange(size) // (side or size) for size, side in zip(SHAPE[1:], first, strict=True))
        assert torch.equal(elements(grid), grid.values[:, rows][..., columns])
        assert torch.equal(elements(grid.transposed), elements(grid).mT)
        assert grid.fits(second) == torch.equal(elements(grid.by(second)), elements(grid))


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [([WHOLE], ROWS), ([(256, 128)], (128, 128)), ([ROWS, (128, 128)], (1, 128)), ([(64, 64)], None)],
)
def test_grids_get_the_coarsest_block_that_keeps_them(blocks, expected):
    assert exact_block([grid_of(block) for block in blocks]) == expected


@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize("value", [torch.tensor(each) for each in (torch.nan, torch.inf, 3, True)], ids=str)
def test_scales_that_are_no_finite_floats_are_refused(block, value):
    for layer, key in (
        (Linear(16, 4, block=block), "weight_scale"),
        (Experts(2, 16, 16, block=block), "down_proj_scale"),
    ):
        state = layer.state_dict()
        with pytest.raises(RuntimeError, match=f"{key} (is not finite|has dtype)"):
            layer.load_state_dict(state | {key: value.expand_as(state[key])}, strict=False)


def test_only_the_scales_of_blocks_may_be_exponents():
    with pytest.raises(RuntimeError, match=r"weight_scale has dtype torch\.uint8"):
        Linear(16, 4).load_state_dict({"weight_scale": torch.full((4, 1), 120, dtype=torch.uint8)}, strict=False)
