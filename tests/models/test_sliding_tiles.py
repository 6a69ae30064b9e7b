"""examples/sliding_tiles.py, on a tiny Wan with random weights. The launch is simulated."""

import sys

import av
import pytest
import sliding_tiles as example
import tiny_pipelines
import torch

import b200_attn
from b200_attn import masks
from tests.support.oracle import relative_l2
from tests.support.sparse import sliding_window


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs the example on the CPU in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["sliding_tiles.py", "A fox", *arguments.split()])
        example.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("tile", [(1, 8, 8), (2, 3, 5)], ids=["whole", "padded"])
@torch.no_grad()
def test_the_processor_is_wans_own_under_a_dense_mask(tile):
    transformer = tiny_pipelines.build("wan").transformer.float()
    layer, latent, window = transformer.blocks[0].attn1, (3, 8, 16), (2, 2, 1)
    rotary = transformer.rope(torch.empty(1, 16, 3, 16, 32))
    tokens = torch.randn(2, 3 * 8 * 16, 512)
    expected = layer(tokens, None, sliding_window(latent, tile, window), rotary)
    assert relative_l2(layer(tokens, None, None, rotary), expected) > 0.1
    layer.set_processor(example.SlidingTileProcessor(masks.sliding_tiles(latent, tile, window)))
    assert relative_l2(layer(tokens, None, None, rotary), expected) < 1e-5


def test_it_changes_over_after_the_dense_steps_and_writes_a_video(simulated_gpu, run):
    printed = run("--random-weights --steps 3 --dense-steps 1 --tile 1 8 8 --window 2 1 1")
    assert "keeps 67% of the blocks" in printed
    # A step runs the one block twice, for guidance, and each run has self- and cross-attention.
    is_sparse = [launch.block_mask is not None for launch in simulated_gpu.launches]
    assert is_sparse == [False, False] * 2 + [True, False] * 4
    assert b200_attn.stats().declined == 0
    with av.open("video.mp4") as file:
        assert len(list(file.decode(video=0))) == 9


def test_dense_and_sparse_steps_ask_for_8_bits(simulated_gpu, eight_bit_wishes, run):
    run("--random-weights --steps 2 --frames 1 --dense-steps 1 --tile 1 8 8 --precision 8bit")
    assert any(launch.block_mask is not None for launch in simulated_gpu.launches)
    assert len(eight_bit_wishes) == len(simulated_gpu.launches)


def test_the_pipeline_gets_its_own_processors_back():
    pipeline = tiny_pipelines.build("wan")
    stock = pipeline.transformer.attn_processors
    with example.tiles_after(pipeline, 1, (1, 8, 8), (1, 1, 1)) as arguments:
        arguments["callback_on_step_end"](
            pipeline, 0, None, {"latents": torch.empty(1, 16, 3, 16, 16)}
        )
        assert pipeline.transformer.attn_processors != stock
    assert pipeline.transformer.attn_processors == stock


def test_it_says_when_no_step_was_sparse(run):
    assert "All 1 steps were dense" in run("--random-weights --steps 1 --frames 1")


def test_another_family_is_refused(run):
    with pytest.raises(SystemExit, match="not a Wan pipeline"):
        run("--model ltx2")
