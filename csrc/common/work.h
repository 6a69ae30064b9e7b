// How a call's work is cut and dealt, and where its results go.
#pragma once

#include <cstdint>

#include "base.h"

namespace b200_attn {

// The ragged end of the keys and the causal diagonal. Each query up to `sloped_rows` sees one key
// more than the one before, and those after it see all. Without a diagonal, `sloped_rows` is 0.
struct Edge {
  int32_t sloped_rows = 0;
  int32_t shift = 0;  // the number of keys, less `sloped_rows`

  // The query sees the keys before this one. It may be negative.
  [[nodiscard]] B200_ATTN_HOST_DEVICE int32_t visible_keys(int32_t row) const {
    return (row + 1 < sloped_rows ? row + 1 : sloped_rows) + shift;
  }
};

// This many waves of items, sorted by length, are enough to even out the end.
inline constexpr int kSortedWaves = 3;

// How the work is cut into jobs, which common/jobs.cuh explains. An item is a run of query
// rows of one head, and a worker is the CTA or cluster that computes it.
struct Schedule {
  int32_t workers = 0;
  int32_t jobs = 0;  // for packed sequences, only a bound
  int32_t item_rows = 0;
  Edge edge;
  Divisor key_tiles;
  Divisor items_per_head;
  Divisor heads;  // query heads per sample
  int32_t whole_jobs = 0;

  int32_t split_items = 0;  // items after the whole ones, which are split along the keys
  int32_t split_share = 0;  // key tiles of those in each job

  int32_t is_longest_first = 0;
  int32_t paired_jobs = 0;
  int32_t paired_heads = 0;
  Divisor sorted_heads;
};

// One of the sequences that are packed along the rows of Q, K and V.
//
// The kernel sees a packed tensor as a batch of overlapping windows of kWindowRows rows, where
// window e ends just before row e. A sequence is the last rows of the window that ends where it
// does. TMA clips every box at the window's end, so the next sequence is never read or written.
//
// The first windows begin before the tensor, but a load faults if its map does. So the map begins
// with the tensor, and a fifth coordinate, `wrap`, steps back by kWindowRows rows through the
// overflow of a 64-bit address. Triton's ragged descriptors are made in the same way.
struct alignas(8) Sequence {
  int32_t q_end, q_len;
  int32_t kv_end, kv_len;
  int32_t items_per_head;
  int32_t end_job;  // its jobs come just before this one
};

// How a worker comes by its jobs. Each address is 0 where that part is not needed.
struct Dealing {
  uint64_t tickets_address = 0;    // a counter; without it, worker w has only ticket w
  uint64_t order_address = 0;      // the job of each ticket; without it, they are the same
  uint64_t sequences_address = 0;  // the packed Sequences, in the order of their jobs
  int32_t sequence_count = 0;
};

// The log-sum-exp, fp32 [batch, q head, query]. The address is 0 to leave it out.
struct LseView {
  uint64_t address = 0;
  int64_t origin = 0;  // the index of row 0 in batch 0 and head 0
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
};

// Results of items that were split along the keys. Share s owns slots 2s and 2s + 1.
struct Partials {
  uint64_t out_address = 0;    // fp32 [slot, item row, feature], each row normalised
  uint64_t stats_address = 0;  // fp32 [slot, item row, 2]: the reference, and log2 of the row sum
};

}  // namespace b200_attn
