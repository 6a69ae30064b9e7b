// The list of a call's work, which follows from its sizes alone. A worker takes one job at a time
// (scheduler.cuh). A job has one or two pieces, and a piece is an item or a range of its keys.
//
// Where the items cost about the same, a job is one item, and the items of a head are adjacent
// so that its K and V stay in L2. Items that would leave most of a last wave idle are instead laid
// end to end and cut into equal shares of key tiles (stream-K). A share touches at most two items,
// and merge_splits joins the pieces.
//
// Under a causal diagonal the list is longest first. Most jobs pair a long item with the
// matching short one of the next head, so they all cost the same and still keep to few heads at a
// time. The last few heads follow unpaired, sorted by length, which evens out the end.
#pragma once

#include "params.h"

namespace b200_attn {

struct Item {
  int batch;
  int head;
  int first_row;
};

struct Piece : Item {
  int kv_batch;   // differs from `batch` only for packed sequences
  int first_key;  // where its first and its last key tile begin; it has at least one
  int last_key;
  int slot;  // of Partials, or kWhole
};

inline constexpr int kWhole = -1;

struct FoundPiece {
  Piece piece;
  bool has_second;  // whether it is the first of two in its job
};

// `flat_head` counts over the batch too.
__device__ __forceinline__ Item locate_item(const Schedule& schedule, int flat_head, int place) {
  const int batch = schedule.heads.divide(flat_head);
  return {batch, flat_head - batch * schedule.heads.value, place * schedule.item_rows};
}

// `index` counts the items of every head.
__device__ __forceinline__ Item locate_item(const Schedule& schedule, int index) {
  const int flat_head = schedule.items_per_head.divide(index);
  return locate_item(schedule, flat_head, index - flat_head * schedule.items_per_head.value);
}

// Where the last key tile begins that any row of the item can see. Tiles are counted from
// `first_key`, and that first one is the answer if the item sees none.
__device__ __forceinline__ int last_visible_tile(const Schedule& schedule, int first_row,
                                                 int first_key) {
  const int end_key = schedule.edge.visible_keys(first_row + schedule.item_rows - 1);
  return first_key + (max(end_key, first_key + 1) - first_key - 1) / kKeyTile * kKeyTile;
}

__device__ __forceinline__ Piece whole_item(const Schedule& schedule, const Item& item) {
  return {item, item.batch, 0, last_visible_tile(schedule, item.first_row, 0), kWhole};
}

__device__ __forceinline__ FoundPiece find_longest_first(const Schedule& s, int job, int piece) {
  const int last_item = s.items_per_head.value - 1;
  const bool is_paired = job < s.paired_jobs;
  int flat_head;
  int place;
  if (is_paired) {
    const int pair = s.items_per_head.divide(job);
    const int index = job - pair * s.items_per_head.value;
    flat_head = 2 * pair + piece;
    place = piece == 0 ? last_item - index : index;
  } else {
    const int index = job - s.paired_jobs;
    const int rank = s.sorted_heads.divide(index);
    flat_head = s.paired_heads + index - rank * s.sorted_heads.value;
    place = last_item - rank;
  }
  return {whole_item(s, locate_item(s, flat_head, place)), is_paired && piece == 0};
}

__device__ __forceinline__ FoundPiece find_in_share(const Schedule& s, int share, int piece) {
  const int split_item = s.key_tiles.divide(share * s.split_share) + piece;
  // In key tiles of that item. A share begins before its second item, and may end after its first.
  const int begin = share * s.split_share - split_item * s.key_tiles.value;
  const int end = begin + s.split_share;

  const Item item = locate_item(s, s.whole_jobs + split_item);
  const int first_key = max(begin, 0) * kKeyTile;
  const int last_key = min((min(end, s.key_tiles.value) - 1) * kKeyTile,
                           last_visible_tile(s, item.first_row, first_key));
  const bool has_second = end > s.key_tiles.value && split_item + 1 < s.split_items;
  return {{item, item.batch, first_key, last_key, 2 * share + piece}, has_second};
}

// `piece` is 0, or 1 if piece 0 has a second.
__device__ __forceinline__ FoundPiece find_piece(const Schedule& s, int job, int piece) {
  if (s.is_longest_first != 0) return find_longest_first(s, job, piece);
  if (job >= s.whole_jobs) return find_in_share(s, job - s.whole_jobs, piece);
  return {whole_item(s, locate_item(s, job)), false};
}

// A job of packed sequences, which lies in `sequence`. A head's last item comes first, as it is
// the longest under a causal diagonal.
__device__ __forceinline__ Piece find_in_sequence(const AttentionParams& params,
                                                  const Sequence& sequence, int job) {
  const Schedule& s = params.schedule;
  const auto from_end = static_cast<uint32_t>(sequence.end_job - 1 - job);
  const auto items_per_head = static_cast<uint32_t>(sequence.items_per_head);
  const int head = static_cast<int>(from_end / items_per_head);
  const int place = static_cast<int>(from_end % items_per_head);
  const int first_row = params.q_len - sequence.q_len + place * s.item_rows;
  const int first_key = params.kv_len - sequence.kv_len;
  return {{sequence.q_end, head, first_row},
          sequence.kv_end,
          first_key,
          last_visible_tile(s, first_row, first_key),
          kWhole};
}

}  // namespace b200_attn
