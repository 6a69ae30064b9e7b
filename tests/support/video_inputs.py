"""Synthetic video-like inputs, whose best blocks are as local as those of real activations."""

import torch
from torch import Tensor

# How far a head looks, in frames, rows and columns.
_REACHES = ((1, 12, 20), (10, 2, 4), (3, 4, 8))
_CONTENT_REACH = (4, 2, 6)


def video(
    heads: int, length: int, frame: tuple[int, int], seed: int = 0, device: str = "cuda"
) -> list[Tensor]:
    """bf16 q, k and v [1, heads, length, 128] in raster order: position, content and noise."""
    generator = torch.Generator(device).manual_seed(seed)
    index = torch.arange(length, device=device)
    rows, columns = frame
    place = torch.stack([index // (rows * columns), index // columns % rows, index % columns], 1)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, generator=generator)

    def field(reach: tuple[int, int, int]) -> Tensor:
        angles = place / torch.tensor(reach, device=device) @ noise(3, 32)
        return torch.cat([angles.cos(), angles.sin()], 1) * 2**0.5

    def tokens(position: Tensor, content: Tensor) -> Tensor:
        return 0.7 * (torch.cat([position, content], 1) + noise(length, 128))

    queries, keys = [], []
    for head in range(heads):
        position, content = field(_REACHES[head % 3]), 0.8 * field(_CONTENT_REACH)
        queries.append(tokens(position, content + 0.3 * noise(1, 64)))
        keys.append(tokens(position, content + 0.6 * field(_CONTENT_REACH)))
    tensors = torch.stack(queries), torch.stack(keys), noise(heads, length, 128)
    return [each[None].bfloat16() for each in tensors]


def top_k(query: Tensor, key: Tensor, density: float, block_size: tuple[int, int]) -> Tensor:
    """The block mask that keeps each row's best blocks, by the product of their means."""
    q_means, k_means = (
        torch.nn.functional.avg_pool2d(each.float(), (size, 1), ceil_mode=True)
        for each, size in zip((query, key), block_size, strict=True)
    )
    scores = q_means @ k_means.mT
    best = scores.topk(round(density * scores.size(-1))).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
