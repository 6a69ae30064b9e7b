// The key tiles of one stage.
//
// Usually the stages are two query tiles, and both visit every tile that the CTA loads. In a sparse
// or a narrow kernel they are one query tile twice, and take its key tiles alternately.
#pragma once

#include <type_traits>

#include "common/tile_walk.cuh"
#include "sparse/sm100_walk.cuh"

namespace b200_attn::sm100 {

template <class Walk>
class AlternateWalk {
 public:
  __device__ __forceinline__ void start(const AttentionParams& params, const Piece& piece,
                                        int stage) {
    walk_.start(params, piece, 0);
    if (stage == 1) walk_.next();
  }
  __device__ __forceinline__ bool next() { return walk_.next() && walk_.next(); }
  __device__ __forceinline__ int key() const { return walk_.key(); }
  __device__ __forceinline__ TileKind kind() const { return walk_.kind(); }

 private:
  Walk walk_;
};

// Both stages' walks have the same length.
template <class Config>
using StageWalk = std::conditional_t<
    Config::kGathers, ListWalk<Config, Config::kStages>,
    std::conditional_t<Config::kSharesQuery, AlternateWalk<TileWalk<Config>>, TileWalk<Config>>>;

}  // namespace b200_attn::sm100
