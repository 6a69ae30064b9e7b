// Plain structs shared by host and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define B200_ATTN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define B200_ATTN_HOST_DEVICE inline
#endif

namespace b200_attn {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kQueryTile = 128;
inline constexpr int kKeyTile = 128;
inline constexpr int kElementBytes = 2;  // of the caller's q, k, v and output
// A tile is stored as panels, whose rows are the widest that TMA's swizzle covers.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kMaxSharedBytes = 227 * 1024;
// Block sizes of the helper kernels: those that put work in order, and the others.
inline constexpr int kRankingThreads = 512;
inline constexpr int kHelperThreads = 256;
// The sides of block_mask's blocks are multiples of this.
inline constexpr int kBlockUnit = 64;
// TMA coordinates are signed 32-bit numbers, and a tile may start up to 512 rows past the end.
inline constexpr int64_t kMaxLength = (int64_t{1} << 31) - 1024;
// The most rows of a packed tensor: see Sequence.
inline constexpr int kWindowRows = 1 << 30;

// The last two are never the caller's.
enum class DataType : int32_t { kBf16, kFp16, kInt8, kE4m3 };

enum class Precision : int32_t {
  kExact,
  kEightBit,  // Q and K in INT8, and P and V in e4m3
};

// The only head size of the 8-bit kernels, at which a row of a tile is one panel wide.
inline constexpr int kEightBitHeadDim = 128;

// What a kernel does about masks.
enum class Masking : int32_t {
  kNone,
  kMasked,  // it takes attn_mask and block_mask
  // The same, for a family whose CTAs otherwise compute two query tiles over shared key tiles. Here
  // they compute one, which therefore never pays for a neighbour's blocks.
  kSparse,
};

// A set of ways in which a variant differs from the default one. Most are choices that only a GPU
// can settle, which `python -m b200_attn tune` may pick in its place.
enum class Tuning : int32_t {
  kDefault = 0,
  kSingle = 1,      // Hopper, for tests: no pairs of CTAs
  kPairs = 2,       // Blackwell: a pair of CTAs shares each MMA
  kPaced = 4,       // Blackwell: the two groups of softmax warps take turns at their exponentials
  kPolynomial = 8,  // Blackwell: a quarter of the exponentials are polynomials
  kNarrow = 16,     // fewer query rows for each CTA, which the plan picks where they fit better
};

B200_ATTN_HOST_DEVICE constexpr Tuning operator+(Tuning a, Tuning b) {
  return static_cast<Tuning>(static_cast<int32_t>(a) | static_cast<int32_t>(b));
}

B200_ATTN_HOST_DEVICE constexpr bool includes(Tuning set, Tuning one) { return set + one == set; }

// kBool keeps the keys that are true. The others are added to the scaled scores.
enum class MaskType : int32_t { kNone, kBool, kBf16, kFp16, kFp32 };

B200_ATTN_HOST_DEVICE constexpr int entry_bytes(MaskType type) {
  if (type == MaskType::kBool) return 1;
  return type == MaskType::kFp32 ? 4 : 2;
}

// The width, and so the alignment, of the loads that fetch `run` adjacent mask entries.
B200_ATTN_HOST_DEVICE constexpr int mask_load_bytes(int run, int bytes_each) {
  return run * bytes_each < 16 ? run * bytes_each : 16;
}

// A mask seen as [batch, q head, query, key]. Strides count elements and are 0 along every
// dimension that is broadcast or has size 1. A 16-bit mask has the type of Q.
struct MaskView {
  uint64_t address = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t key_stride = 0;
  MaskType type = MaskType::kNone;
};

// A table with a row for each query tile of each head. Its strides count its own elements, and are
// 0 along every dimension in which the masks do not vary.
struct TileTable {
  uint64_t address = 0;
  int32_t batch_stride = 0;
  int32_t head_stride = 0;
  int32_t row_stride = 0;

  [[nodiscard]] B200_ATTN_HOST_DEVICE int32_t row_offset(int batch, int head, int q_tile) const {
    return batch * batch_stride + head * head_stride + q_tile * row_stride;
  }
};

// One byte for each 128 x 128 tile of attn_mask. A full tile keeps keys and alters nothing, an
// empty one only alters, and a mixed one does both.
struct TileStates : TileTable {
  static constexpr uint8_t kKeeps = 1;   // some key takes part
  static constexpr uint8_t kAlters = 2;  // some score is changed
  static constexpr uint8_t kCounts = 4;  // some key is neither removed nor padded

  // An entry of at most this is finite padding, and a mixed tile in which no key counts is padded.
  static constexpr float kPadding = -8192.0F;
  static constexpr uint8_t kPadded = kKeeps | kAlters;
};

// The states of 32 adjacent key tiles under all of a call's masks, a bit for each.
struct alignas(16) TileGroup {
  static constexpr int kTiles = 32;

  // The bits of the tiles in its group up to and including `tile`.
  static B200_ATTN_HOST_DEVICE constexpr uint32_t bits_up_to(uint32_t tile) {
    return (2U << (tile % kTiles)) - 1;
  }

  uint32_t keeps;
  uint32_t alters;
  int32_t previous;     // the nearest earlier group of the row that keeps a tile, or -1
  int32_t kept_before;  // tiles, in all the earlier groups of the row
};

// Of TileGroups. It is what the attention kernel walks.
struct TileIndex : TileTable {};

// The least k for which 2^k >= n.
constexpr uint32_t ceil_log2(uint64_t n) {
  uint32_t bits = 0;
  while ((uint64_t{1} << bits) < n) ++bits;
  return bits;
}

// Division of 0 <= n < 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  int32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  Divisor() = default;
  explicit Divisor(int32_t divisor) : value(divisor) {
    const auto wide = static_cast<uint64_t>(divisor);
    shift = ceil_log2(wide);
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - wide) << 32) / wide + 1);
  }

  [[nodiscard]] B200_ATTN_HOST_DEVICE int32_t divide(int32_t n) const {
    const auto bits = static_cast<uint32_t>(n);
    const auto high = static_cast<uint32_t>((uint64_t{bits} * multiplier) >> 32);
    return static_cast<int32_t>((high + bits) >> shift);
  }
};

// block_mask seen as [batch, q head, block of queries, block of keys], with strides as MaskView's.
struct BlockMaskView {
  uint64_t address = 0;  // 0 if there is none
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t key_stride = 0;
  Divisor rows, keys;  // of one block
  int32_t last_row = 0;
  int32_t last_key = 0;
  int32_t cuts_tiles = 0;  // a side is an odd multiple of kBlockUnit
};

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

// How the work is cut into entries, which common/entries.cuh explains. An item is a block of query
// rows of one head, and a worker is the CTA or cluster that computes it.
struct Schedule {
  int32_t workers = 0;
  int32_t entries = 0;  // for packed sequences, only a bound
  int32_t item_rows = 0;
  Edge edge;
  Divisor key_tiles;
  Divisor blocks;  // items per head
  Divisor heads;   // query heads per batch entry
  int32_t whole_entries = 0;

  int32_t split_items = 0;  // items after the whole ones, which are split along the keys
  int32_t split_share = 0;  // key tiles of those in each entry

  int32_t is_longest_first = 0;
  int32_t paired_entries = 0;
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
  int32_t blocks;     // items per head
  int32_t end_entry;  // its entries come just before this one
};

// How a worker comes by its entries. Each address is 0 where that part is not needed.
struct Dealing {
  uint64_t tickets_address = 0;    // a counter; without it, worker w has only ticket w
  uint64_t order_address = 0;      // the entry of each ticket; without it, they are the same
  uint64_t sequences_address = 0;  // the packed Sequences, in the order of their entries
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

inline constexpr float kLog4E = 0.7213475204444817F;

// The factors that scale a score and turn it into a logarithm of each base.
struct alignas(8) LogScale {
  float base2 = 0.0F;
  float base_e = 0.0F;
};

B200_ATTN_HOST_DEVICE constexpr LogScale log_scale_of(float scale) {
  return {2 * (scale * kLog4E), scale};
}

// How the entries of attn_mask's mixed tiles reach the warps that need them.
enum class EntryRoute : int32_t {
  kDirect,  // each thread loads its own from global memory
  kKeyRow,  // the rows are all alike, and a loader puts one in shared memory, as floats
  kTiles,   // TMA brings them to shared memory
};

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
  uint64_t k_address = 0;  // float [batch, k head, key tile]
  uint64_t v_address = 0;  // Channel [batch, v head, feature]
  int32_t k_heads = 0;
  int32_t v_heads = 0;
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];  // NOLINT(*-avoid-c-arrays): device code cannot use std::array
};

struct AttentionParams {
  TensorMap q_map, k_map, v_map, out_map;
  TensorMap mask_map;  // only for EntryRoute::kTiles
  Schedule schedule;
  Dealing dealing;
  Divisor k_group, v_group;  // query heads per K head and per V head
  int32_t cluster_size = 1;
  int32_t q_len = 0;  // these three are kWindowRows for packed sequences
  int32_t kv_len = 0;
  int32_t wrap = 0;
  LogScale log_scale;
  int32_t scales_first = 0;     // the scale cannot wait until after the maximum and the masks
  float redo_headroom = 0.0F;   // see OnlineSoftmax
  int32_t mask_is_aligned = 0;  // keys are adjacent, and rows start where a vector load may
  EntryRoute entry_route = EntryRoute::kDirect;
  LseView lse;
  Partials partials;
  MaskView mask;
  BlockMaskView block_mask;
  TileIndex tile_index;
  Scales scales;
};

struct ResetParams {
  uint64_t tickets_address = 0;
};

struct ClassifyParams {
  MaskView mask;
  uint64_t states_address = 0;
  int32_t tiles = 0;
  int32_t tiles_per_cta = 0;  // at most one for each warp
  int32_t rows = 0;           // distinct ones: 1 along a broadcast dimension
  int32_t keys = 0;
  Divisor key_tiles, query_tiles, heads;
};

// Q, K or V, as blocks of kBlockRows rows of one head. Strides count elements.
struct RowBlocks {
  static constexpr int kBlockRows = 128;

  uint64_t address = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int32_t rows = 0;
  int32_t count = 0;
  Divisor blocks, heads;  // per head, and per batch entry
};

inline constexpr int kBoundCtasPerSm = 6;  // enough loads in flight to read at the memory's speed

// What one CTA of bound_scores has found: the largest squared norm of a row. A NaN counts as +inf.
struct alignas(8) SquaredNorms {
  float query, key;
};

struct BoundParams {
  RowBlocks q, k;
  DataType dtype = DataType::kBf16;
  int32_t head_dim = 0;
  uint64_t states_address = 0;  // aligned to 16 bytes
  int32_t tiles = 0;
  uint64_t norms_address = 0;  // SquaredNorms for each CTA, left unwritten if no tile is padded
};

// What index_tiles needs to leave out padded tiles. `count` is 0 where it must keep them.
struct PaddingBound {
  MaskView mask;
  uint64_t norms_address = 0;
  int32_t count = 0;  // of SquaredNorms
  int32_t q_len = 0;
  int32_t kv_len = 0;
  float scale = 0.0F;
};

struct IndexParams {
  TileStates states;  // of attn_mask; the address is 0 without one
  PaddingBound padding;
  BlockMaskView block_mask;
  TileIndex index;
  uint64_t tickets_address = 0;
  uint64_t kept_address = 0;  // for a fork: an int32 for each row, the tiles that it keeps
  int32_t rows = 0;           // of the index
  int32_t key_tiles = 0;
  Divisor query_tiles, heads;  // distinct ones
};

struct ForkParams {
  uint64_t kept_address = 0;  // see IndexParams
  int32_t rows = 0;           // of the index
  int32_t least_tiles = 0;    // that the index must keep, for 8 bits to pay
  int32_t entries = 0;        // of the schedule: a counter that starts here is spent
  uint64_t eight_bit_tickets_address = 0;
  uint64_t exact_tickets_address = 0;
};

// Which keys of a head some query may see. The others must not set a scale or a mean.
struct KeyUse {
  MaskView mask;  // bool and the same for every row, or absent
  BlockMaskView block_mask;
  int32_t q_heads = 0;
  Divisor block_rows;  // distinct rows of block_mask
};

// Of one channel, over the used keys in a run of tiles.
struct alignas(16) ChannelRange {
  float sum;  // times kSumScale, so that it cannot overflow
  float lowest, highest;
  float keys;

  static constexpr float kSumScale = 0x1p-32F;
};

inline constexpr int kMeasureCtasPerSm = 3;

// For measure_channels and finish_channels. The heads of K come first, and then those of V.
struct ChannelParams {
  RowBlocks k, v;
  KeyUse use;
  DataType dtype = DataType::kBf16;
  int32_t k_heads = 0;  // in the whole batch
  int32_t run_tiles = 0;
  Divisor runs;                       // per head
  uint64_t ranges_address = 0;        // ChannelRange [head, run, feature]
  uint64_t channels_address = 0;      // Channel [head, feature]
  uint64_t fork_tickets_address = 0;  // see eight_bits_lost()
};

// Blackwell's code would spill with the registers that three leave it.
B200_ATTN_HOST_DEVICE constexpr int quantise_ctas_per_sm(int arch) { return arch >= 100 ? 2 : 3; }

struct QuantiseParams {
  RowBlocks q, k, v;
  KeyUse use;
  DataType dtype = DataType::kBf16;
  LogScale log_scale;
  Divisor k_group;               // query heads per K head
  int32_t interleaves_keys = 0;  // see quantise_values.cuh
  uint64_t k_channels_address = 0;
  Scales scales;
  // Bytes [batch, head, row, feature] for Q and K, and [batch, head, key tile, feature, key] for V.
  // The rows of Q and K are not padded to whole tiles.
  uint64_t q_address = 0, k_address = 0, v_address = 0;
  uint64_t fork_tickets_address = 0;  // see eight_bits_lost()
};

struct OrderParams {
  Schedule schedule;
  TileIndex index;
  uint64_t order_address = 0;
};

// The int32 offsets of packed sequences into a tensor of `total` rows.
struct Offsets {
  uint64_t address = 0;
  int64_t stride = 0;
  int32_t total = 0;
};

struct ListParams {
  Offsets q, kv;
  uint64_t sequences_address = 0;
  uint64_t tickets_address = 0;
  int32_t count = 0;  // of Sequences, which is one more than there are offsets
  int32_t heads = 0;
  Divisor item_rows;
};

struct MergeParams {
  Schedule schedule;
  Partials partials;
  Divisor share, item_rows;  // the schedule's split_share and item_rows
  DataType dtype = DataType::kBf16;
  int32_t head_dim = 0;
  int32_t q_len = 0;
  LseView lse;
  uint64_t out_address = 0;
  int64_t out_batch_stride = 0;
  int64_t out_head_stride = 0;
  int64_t out_row_stride = 0;
};

// Each thread of merge_splits finishes this many adjacent features of one row.
inline constexpr int kMergeFeatures = 4;

}  // namespace b200_attn
