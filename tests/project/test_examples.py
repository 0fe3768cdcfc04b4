"""The demo and the examples."""

import numpy as np

import refuse
from examples import train_gpt, transformer_block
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


def test_gpt_learns_and_its_cache_gives_the_logits_of_a_full_pass():
    config = train_gpt.Config(layers=1, width=16, heads=2, context=8, batch=8)
    rng = np.random.default_rng(0)
    text = train_gpt.encode(train_gpt.make_text(rng, sentences=50))
    batch = train_gpt.random_batch(rng, text, config)
    before = train_gpt.loss_of(train_gpt.random_model(rng, config), batch, config, None)
    model = train_gpt.train(text, config, 100, "cpu", rng)
    assert train_gpt.loss_of(model, batch, config, None) < before / 2

    tokens, caches = text[: config.context], train_gpt.empty_caches(config)
    traces = refuse.cache_info().traces
    logits = [
        train_gpt.next_logits(model, caches, np.array(token), np.array(position), config)
        for position, token in enumerate(tokens)
    ]
    assert refuse.cache_info().traces == traces + 1
    assert_same(np.stack(logits), train_gpt.forward(model, tokens[None], config)[0], atol=1e-5)
    assert train_gpt.write_sentence(model, config, "cpu", rng).startswith("T")
