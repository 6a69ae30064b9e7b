#include "host/tensor_maps.h"

#include <array>
#include <cstring>

#include "host/driver.h"

namespace b200_attn::host {
namespace {

constexpr int kFirstBlackwell = 100;

// Blackwell drivers can encode the map of a small view that is not dense, such as an expanded one,
// so that it faults. The remedy is NVIDIA's, from the known issues in the release notes of data
// center driver 595.71.05: clear bit 85 when the memory is smaller than 128 KB. The span of a map
// that overhangs its memory says nothing about that, so it is always mended.
void mend_small_blackwell_map(const TensorMapArgs& args, CUtensorMap& map) {
  constexpr uint64_t kSmallBytes = uint64_t{128} * 1024;
  uint64_t span_bytes = args.sizes[0] * args.element_bytes;
  for (size_t dim = 1; dim < args.sizes.size(); ++dim) {
    span_bytes += (args.sizes[dim] - 1) * args.stride_bytes[dim - 1];
  }
  if (span_bytes < kSmallBytes || args.overhangs) {
    map.opaque[1] &= ~(uint64_t{1} << (85 - 64));
  }
}

}  // namespace

void encode_tensor_maps(Launch& launch, decltype(&cuTensorMapEncodeTiled) encode) {
  static_assert(sizeof(CUtensorMap) == sizeof(TensorMap));
  constexpr std::array<uint32_t, 5> kElementStrides = {1, 1, 1, 1, 1};
  for (const TensorMapArgs& args : launch.tensor_maps) {
    alignas(128) CUtensorMap map;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the host never follows a device address.
    void* const address = reinterpret_cast<void*>(args.address);
    const CUtensorMapDataType type =
        args.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    check(encode(&map, type, static_cast<uint32_t>(args.sizes.size()), address, args.sizes.data(),
                 args.stride_bytes.data(), args.box.data(), kElementStrides.data(),
                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encode a tensor map for", launch.kernel->name);
    if (launch.kernel->arch >= kFirstBlackwell) {
      mend_small_blackwell_map(args, map);
    }
    std::memcpy(&launch.params[args.param_offset], &map, sizeof(map));
  }
}

}  // namespace b200_attn::host
