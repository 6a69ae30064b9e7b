"""Attention for diffusers' HunyuanVideo 1.5 with no L x L mask: `install(pipe.transformer)`."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import HunyuanVideo15Transformer3DModel
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_hunyuan_video15 import (
    HunyuanVideo15AttnProcessor2_0,
)
from torch import Tensor

import b200_attn
from b200_attn import _scope
from b200_attn.integrations.diffusers import register

__all__ = ["Processor", "install"]


class Processor(HunyuanVideo15AttnProcessor2_0):
    """diffusers' processor masks padded keys and padded queries, in one square. This masks the keys
    with one row, and clears the padded queries' results afterwards, which comes to the same.
    """

    _attention_backend = AttentionBackendName(register())
    _choice: str | None = None  # the precision. The first release's pickles have none.

    def __init__(self, *, precision: str | None = None) -> None:
        super().__init__()
        self._choice = None if precision is None else _scope.check(precision)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`attention_mask` is [B, text tokens], and is zero at the padding."""
        video, text = hidden_states, encoder_hidden_states
        if attention_mask.shape != text.shape[:2]:
            raise ValueError(
                f"attention_mask {list(attention_mask.shape)} must be {list(text.shape[:2])}, "
                "the batch and length of encoder_hidden_states"
            )

        def heads_of(projection: Any, tokens: Tensor, norm: Any = None) -> Tensor:
            projected = projection(tokens).unflatten(2, (attn.heads, -1))
            return projected if norm is None else norm(projected)

        def rotated(tensor: Tensor) -> Tensor:
            if image_rotary_emb is None:
                return tensor
            return apply_rotary_emb(tensor, image_rotary_emb, sequence_dim=1)

        query = _joined(
            rotated(heads_of(attn.to_q, video, attn.norm_q)),
            heads_of(attn.add_q_proj, text, attn.norm_added_q),
        )
        key = _joined(
            rotated(heads_of(attn.to_k, video, attn.norm_k)),
            heads_of(attn.add_k_proj, text, attn.norm_added_k),
        )
        value = _joined(heads_of(attn.to_v, video), heads_of(attn.add_v_proj, text))

        is_text = attention_mask.bool()
        keys_kept = F.pad(is_text, (video.size(1), 0), value=True)
        out = _scope.call_under(
            _scope.serving(self._choice),
            dispatch_attention_fn,
            query,
            key,
            value,
            attn_mask=keys_kept[:, None, None, :],
            backend=self._attention_backend,
            parallel_config=self._parallel_config,
        )

        video, text = out.flatten(2).to(query.dtype).split([video.size(1), text.size(1)], dim=1)
        text = text.masked_fill(~is_text.unsqueeze(2), 0)
        linear, dropout = attn.to_out
        return dropout(linear(video)), attn.to_add_out(text)


def _joined(video: Tensor, text: Tensor) -> Tensor:
    return torch.cat([video, text], dim=1)


def install(transformer: Any, *, precision: str | None = None) -> None:
    """Gives every block a `Processor`, and patches the text refiner, which calls SDPA itself.

    `precision` is the blocks'. By default it is that of the patches that cover a call, and exact if
    they name none. The refiner is exact.
    """
    if not isinstance(transformer, HunyuanVideo15Transformer3DModel):
        raise TypeError(
            "transformer must be a HunyuanVideo15Transformer3DModel, "
            f"not {type(transformer).__name__}"
        )
    layers = [block.attn for block in transformer.transformer_blocks]
    for layer in layers:
        if type(layer.processor) not in (HunyuanVideo15AttnProcessor2_0, Processor):
            raise ValueError(
                f"a block has the processor {type(layer.processor).__name__}, whose work would be "
                "lost. Use b200_attn.patch(transformer) with it."
            )
    for layer in layers:
        processor = Processor(precision=precision)
        processor._parallel_config = layer.processor._parallel_config
        layer.set_processor(processor)
    b200_attn.patch(transformer.context_embedder, precision=_scope.EXACT)
