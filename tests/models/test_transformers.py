"""The transformers implementation, with the launch simulated."""

import pytest
import torch
import transformers

import b200_attn
from b200_attn.integrations.transformers import register
from tests.support.oracle import relative_l2

_SIZES = {"vocab_size": 50, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
CONFIGS = {
    "causal, grouped": lambda: transformers.LlamaConfig(
        **_SIZES, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.05
    ),
    "bidirectional": lambda: transformers.BertConfig(
        **_SIZES, num_attention_heads=4, initializer_range=0.05
    ),
}


@pytest.mark.parametrize("padding", [0, 90])
@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_it_agrees_with_sdpa_and_keeps_the_mask(simulated_gpu, kind, padding):
    model = transformers.AutoModel.from_config(
        CONFIGS[kind](), attn_implementation=register(), dtype=torch.bfloat16
    ).eval()
    tokens, keep = torch.randint(50, (2, 140)), torch.ones(2, 140, dtype=torch.bool)
    keep[0, :padding] = False
    with b200_attn.strict():  # or so small a call with a mask would be left to SDPA
        ours = model(tokens, attention_mask=keep).last_hidden_state[keep]
    model.set_attn_implementation("sdpa")
    stock = model(tokens, attention_mask=keep).last_hidden_state[keep]

    assert relative_l2(ours, stock.double()) <= torch.finfo(torch.bfloat16).eps
    [launch] = simulated_gpu.launches
    assert (launch.attn_mask is not None) == (padding > 0)
    assert b200_attn.stats().declined == 0


@torch.no_grad()
def test_it_compiles_without_a_graph_break(simulated_gpu):
    model = transformers.AutoModel.from_config(CONFIGS["bidirectional"](), dtype=torch.bfloat16)
    model.eval().set_attn_implementation(register())
    tokens = torch.randint(50, (2, 140))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with b200_attn.strict():  # while it is traced, the model makes a mask
        assert torch.equal(compiled(tokens).last_hidden_state, model(tokens).last_hidden_state)
    assert b200_attn.stats().served == 2


def test_a_model_that_sdpa_cannot_express_is_refused():
    with_sinks = transformers.GptOssConfig(**_SIZES, num_local_experts=4)
    with pytest.raises(ValueError, match="does not support"):
        transformers.AutoModel.from_config(with_sinks, attn_implementation=register())
