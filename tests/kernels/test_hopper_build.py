"""What can be checked of the Hopper kernels without such a GPU."""

import pytest

from kernels.hopper import attention, linear, product, tiles
from tests.kernels.cases import make_layout, randn


def test_the_kernels_compile_with_the_structs_that_python_packs():
    codes = [
        product.compiled(product.DENSE_SHAPES[0], False, product.Activation.SILU, 0),
        product.compiled(product.EXPERT_SHAPES[0], True, product.Activation.NONE, 257),
        attention.compiled(True, 64, 3),
        attention.compiled(False, 512, 8),
    ]
    assert all(code.cubin.startswith(b"\x7fELF") for code in codes)


def test_tiles_cover_each_lanes_tokens_and_no_padding():
    layout, _, _ = make_layout([(5, 1), (2, 300), (7, 2)], 4, 8, padding=2)
    listed = tiles.list_tiles(layout, 500, counters=3)
    assert listed.table[: listed.number.item()].tolist() == [
        [0, 4, 0, 24],
        [4, 500, 1, 508],
        [504, 500, 1, 1008],
        [1004, 200, 1, 1208],
        [1204, 8, 2, 36],
    ]
    assert not listed.counters.any()


def test_panels_hold_each_steps_columns_together_and_end_in_zeros():
    weights = randn(2, 32, 80)
    panels = product.in_panels(weights)
    assert panels.shape[3] * panels.element_size() == 128
    rows = panels.transpose(1, 2).flatten(2)
    assert rows[..., :80].equal(weights)
    assert not rows[..., 80:].any()


@pytest.mark.parametrize("rows", [64, 4096, 157184])
def test_every_chosen_tile_is_one_that_was_compiled(rows):
    for tokens in (*range(1, 600, 7), 8192, 24576):
        shape, width, splits = linear.choose_tiling(tokens, rows, 64, (2, 4), 132)
        assert shape in product.DENSE_SHAPES and splits in (2, 4)
        assert width in range(shape.step, shape.widest + 1, shape.step)
