// What the quantised tensors stand for.
#pragma once

#include <cstdint>

#include "base.h"

namespace b200_attn {

// What turns a row of quantised Q, times a tile of quantised K, into scores.
struct alignas(8) QueryScale {
  float base2;  // times the tile's scale and the integer product, it gives a base-2 logarithm
  float shift;  // what the mean of K adds to each of the row's scores, as a base-4 logarithm
};

// A channel of K or V is its mean, plus, for V, its scale times the quantised value.
struct alignas(8) Channel {
  float scale;
  float mean;
};

// What an 8-bit kernel needs beside its quantised tensors.
struct Scales {
  uint64_t q_address = 0;  // QueryScale [batch, q head, query]
  uint64_t k_address = 0;  // float [batch, k head, key tile], or for a sparse kernel two a tile
  uint64_t v_address = 0;  // Channel [batch, v head, feature]
  int32_t k_heads = 0;
  int32_t v_heads = 0;
};

}  // namespace b200_attn
