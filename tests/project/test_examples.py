"""The demo and the example."""

import numpy as np

import refuse
from examples import transformer_block
from refuse.cli.commands import main
from tests.support import assert_same


def test_demo_checks_its_result_and_prints_the_speed_up(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "matches NumPy" in printed
    assert "times as fast" in printed


def test_transformer_block_matches_numpy(device):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((10, 48), np.float32)
    weights = transformer_block.random_weights(rng, width=48)
    actual = refuse.jit(transformer_block.block, device=device)(x, weights)
    assert_same(actual, transformer_block.block(x, weights), atol=1e-5)
