"""Files that a release wrote, which every later one must load. Never make them again.

Those in 0.1.0/ come from commit 7928fce under torch 2.11, with the launch simulated:

patched.pickle    `Model()` under `patch(model)`
wrapped.pickle    the same, after which `forward` was wrapped in a `functools.partial`
unpatched.pickle  that one after `unpatch()`, which could only switch the wrapped patch off
attention.pt2     `torch.export` of a causal `attention_with_lse`, of [2, 2, any length, 64]
blockwise.pt2     the same where no kernel serves, which holds `b200_attn::_blockwise`

These come from commit c608c76, the last without `precision`, in the same way:

forced.pickle     `Model()` under `patch(model, force=True)`
patterned.pt2     `attention_with_lse` of [2, 2, any length, 128] with a 2-D mask of blocks of
                  128 x 64, which holds `b200_attn::_patterned`
varlen.pt2        a causal `attention_varlen` with its LSE, of [any total, 4, 64], which does too
packed.pt2        the same where no kernel serves, which holds `b200_attn::_packed`

And these from commit 8327dad:

eight_bit.pickle  two of `Model()` in a `Sequential` that is patched for 8 bits, the first exact
ltx.pickle        what `ltx.install(..., precision="8bit")` puts in a layer, which holds a `Choice`
eight_bit.pt2     the call of patterned.pt2 in 8 bits, which holds `b200_attn::_eight_bit`
signatures.txt    every public function, class and method, as `inspect.signature` prints it

Those in 4886771/ come from that commit, in the same way. A dictionary by precision has None too.

precisions.pickle       by the patches made, in order: a `Twice()`, and its three calls' precisions
forced.pickle           `Model()` under `patch(model, force=True, precision="8bit")`
wrapped.pickle          as in 0.1.0/
wrapped_before.pickle   the same, but `forward` was wrapped before the patch
functions.pickle        a `Holder` of what had SDPA's name under a patch, `attention` and `sdpa`
ltx.pickle              by precision, what `ltx.install` puts in a layer
hunyuan_video15.pickle  by precision, a `Processor`
comfyui.pickle          by precision, the `model_options` that the node sets
workflow.json           the node with each precision, in the format of ComfyUI's API
patched.pt2             `Twice()` in 8 bits with `first` exact, under `keep_in_export()`, of
                        [2, 2, any length, 128]. It holds `b200_attn::_empty_like_sdpa`.
patched_strict.pt2      the same from a strict export
patterns.pt2            the calls of patterned.pt2 and varlen.pt2, each also at head size 32
refuse.pt2              a strict export in strict mode, which holds `b200_attn::_refuse`
"""

import torch
import torch.nn.functional as F


class Attention(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Attention()

    def forward(self, x):
        return self.layer(x)


class Twice(torch.nn.Module):
    """It attends in each of two models, and then by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Model(), Model()

    def forward(self, x):
        x = self.second(self.first(x))
        return F.scaled_dot_product_attention(x, x, x)


class Holder(torch.nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        for function in self.functions:
            x = function(x, x, x)
        return x
