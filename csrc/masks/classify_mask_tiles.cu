// Finds the TileStates of attn_mask's 128 x 128 tiles. A warp glances at each, which settles most
// of those of a dense bias, and the whole CTA then reads the others until it is sure of them.
#include "masks/params.h"
#include "ptx/sync.cuh"

namespace b200_attn {
namespace {

constexpr int kChunkBytes = 16;

// Nothing more that is read can change this state.
constexpr int kSettled = TileStates::kKeeps | TileStates::kAlters | TileStates::kCounts;

// What one thread has found in its part of a tile. It looks at 32-bit words of whole entries.
class Findings {
 public:
  __device__ __forceinline__ explicit Findings(MaskType type) : type_(type) {
    static_assert(TileStates::kPadding == -8192.0F);
    if (type == MaskType::kBf16) dropped_ = 0xff80ff80U, padding_ = 0xc6000000U;
    if (type == MaskType::kFp16) dropped_ = 0xfc00fc00U, padding_ = 0xf0000000U;
    if (type == MaskType::kFp32) dropped_ = 0xff800000U, padding_ = 0xc6000000U;
    magnitude_ = type == MaskType::kFp32 ? 0x7fffffffU : 0x7fff7fffU;
  }

  // `valid` has ones in the bits of the entries that count.
  __device__ __forceinline__ void see(uint32_t word, uint32_t valid) {
    keeps_ |= (word ^ dropped_) & valid;
    if (type_ == MaskType::kBool) {
      alters_ |= (word ^ 0x01010101U) & valid;
      counts_ = keeps_;
      return;
    }
    alters_ |= word & magnitude_ & valid;
    if (type_ == MaskType::kFp32) {
      see_float(word, valid, dropped_);
    } else {
      see_float(word << 16, valid << 16, dropped_ << 16);
      see_float(word & 0xffff0000U, valid >> 16, dropped_ << 16);
    }
  }

  // `any(condition)` says whether it holds in any of the threads that share the tile.
  template <class Any>
  __device__ __forceinline__ int state(Any any) const {
    return (any(keeps_ != 0) ? TileStates::kKeeps : 0) |
           (any(alters_ != 0) ? TileStates::kAlters : 0) |
           (any(counts_ != 0) ? TileStates::kCounts : 0);
  }

  __device__ __forceinline__ int state_of_cta() const {
    return state([](bool condition) { return __syncthreads_or(condition) != 0; });
  }

 private:
  // The entry is in the high bits. Those of the numbers from kPadding to -inf are one range.
  __device__ __forceinline__ void see_float(uint32_t bits, uint32_t valid, uint32_t infinity) {
    if (bits - padding_ > infinity - padding_) counts_ |= valid;
  }

  MaskType type_;
  uint32_t dropped_ = 0;  // false or -inf
  uint32_t padding_ = 0;  // kPadding, in the high bits
  uint32_t magnitude_;
  uint32_t keeps_ = 0;
  uint32_t alters_ = 0;
  uint32_t counts_ = 0;
};

// Ones in the first `count` bytes of a word.
__device__ __forceinline__ uint32_t first_bytes(int count) {
  return __funnelshift_lc(0xffffffffU, 0, 8 * max(count, 0));
}

__device__ __forceinline__ void see_entry(Findings& findings, uint64_t address, int size) {
  const uint32_t word = size == 1   ? *ptx::global_pointer<const uint8_t>(address)
                        : size == 2 ? *ptx::global_pointer<const uint16_t>(address)
                                    : *ptx::global_pointer<const uint32_t>(address);
  findings.see(word, first_bytes(size));
}

// One tile, or as much of it as the mask has.
struct Block {
  uint64_t address;
  int64_t row_bytes, key_bytes;  // strides
  int size;                      // of an entry
  int rows, keys;
  bool is_inner;  // its rows have at least a chunk's worth of entries on either side

  // Called by one warp, which reads about every fourth entry of the first row, and its last.
  __device__ __forceinline__ bool is_settled_at_a_glance(MaskType type) const {
    Findings findings(type);
    see_entry(
        findings,
        address + min(4 * ptx::lane_index() + 3 * (ptx::lane_index() / 16), keys - 1) * key_bytes,
        size);
    return findings.state(ptx::any_lane) == kSettled;
  }

  // Each row is covered by aligned chunks, the first and last of which may reach past the tile.
  __device__ __forceinline__ bool can_read_chunks() const {
    return key_bytes == size && keys == kKeyTile &&
           (is_inner || (address | row_bytes) % kChunkBytes == 0);
  }

  __device__ __forceinline__ void see_chunk(Findings& findings, int row, int chunk) const {
    const uint64_t start = address + row * row_bytes;
    const int begin = static_cast<int>(start % kChunkBytes) - chunk * kChunkBytes;
    const int end = begin + kKeyTile * size;
    if (row >= rows || end <= 0) return;
    const uint4 data = *ptx::global_pointer<const uint4>(start - begin);
    const uint32_t words[] = {data.x, data.y, data.z, data.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      findings.see(words[i], first_bytes(end - 4 * i) & ~first_bytes(begin - 4 * i));
    }
  }

  __device__ __forceinline__ int classify_by_chunks(Findings& findings) const {
    constexpr int kLoadsInFlight = 4;
    const int thread = static_cast<int>(threadIdx.x);
    const int chunks = kKeyTile * size / kChunkBytes;
    const int row_step = kHelperThreads / chunks;
    if (thread < kQueryTile) see_chunk(findings, thread, chunks);
    int state = 0;
    for (int first = 0; first < rows && state != kSettled; first += kLoadsInFlight * row_step) {
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        see_chunk(findings, first + i * row_step + thread / chunks, thread % chunks);
      }
      state = findings.state_of_cta();
    }
    return state;
  }

  // Adjacent threads take adjacent entries, whichever way the mask lies. Those past the end read
  // the last, so that no branch parts the loads.
  template <class Entry>
  __device__ __forceinline__ int classify_by_entries(Findings& findings) const {
    constexpr int kLoadsInFlight = 16;
    constexpr int kLinesAtOnce = kHelperThreads / kKeyTile;
    const bool by_rows = rows > 1 && row_bytes < key_bytes;
    const int thread = static_cast<int>(threadIdx.x);
    const int lines = by_rows ? keys : rows;
    const int64_t line_bytes = by_rows ? key_bytes : row_bytes;
    const uint64_t start = address + (by_rows ? min(thread % kQueryTile, rows - 1) * row_bytes
                                              : min(thread % kKeyTile, keys - 1) * key_bytes);
    int state = 0;
    for (int first = 0; first < lines && state != kSettled;
         first += kLoadsInFlight * kLinesAtOnce) {
      Entry entries[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int line = min(first + i * kLinesAtOnce + thread / kKeyTile, lines - 1);
        entries[i] = *ptx::global_pointer<const Entry>(start + line * line_bytes);
      }
#pragma unroll
      for (const Entry entry : entries) findings.see(entry, first_bytes(sizeof(Entry)));
      state = findings.state_of_cta();
    }
    return state;
  }

  __device__ __forceinline__ int classify(MaskType type) const {
    Findings findings(type);
    if (can_read_chunks()) return classify_by_chunks(findings);
    if (size == 1) return classify_by_entries<uint8_t>(findings);
    return size == 2 ? classify_by_entries<uint16_t>(findings)
                     : classify_by_entries<uint32_t>(findings);
  }
};

__device__ __forceinline__ Block locate_block(const ClassifyParams& params, int tile) {
  const MaskView& mask = params.mask;
  const int flat_row = params.key_tiles.divide(tile);
  const int flat_head = params.query_tiles.divide(flat_row);
  const int batch = params.heads.divide(flat_head);
  const int head = flat_head - batch * params.heads.value;
  const int row = (flat_row - flat_head * params.query_tiles.value) * kQueryTile;
  const int key = (tile - flat_row * params.key_tiles.value) * kKeyTile;
  const int size = entry_bytes(mask.type);
  const int64_t offset = batch * mask.batch_stride + head * mask.head_stride +
                         row * mask.row_stride + key * mask.key_stride;
  return {mask.address + offset * size,
          mask.row_stride * size,
          mask.key_stride * size,
          size,
          min(params.rows - row, kQueryTile),
          min(params.keys - key, kKeyTile),
          key > 0 && params.keys - key >= kKeyTile + kChunkBytes};
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads)
    classify_mask_tiles(const __grid_constant__ ClassifyParams params) {
  static_assert(kQueryTile == kKeyTile);
  __shared__ bool is_settled[kHelperThreads / kWarpSize];
  const int first = static_cast<int>(blockIdx.x) * params.tiles_per_cta;
  const int count = min(params.tiles_per_cta, params.tiles - first);
  const MaskType type = params.mask.type;

  ptx::follow_previous_kernel();
  // For a single row, the glance would take as long as the rest.
  if (const int warp = ptx::warp_index(); warp < count) {
    const bool is =
        params.rows > 1 && locate_block(params, first + warp).is_settled_at_a_glance(type);
    if (ptx::lane_index() == 0) is_settled[warp] = is;
  }
  __syncthreads();

#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int state = is_settled[i] ? kSettled : locate_block(params, first + i).classify(type);
    if (threadIdx.x == 0) {
      ptx::global_pointer<uint8_t>(params.states_address)[first + i] = static_cast<uint8_t>(state);
    }
  }
}

}  // namespace b200_attn
