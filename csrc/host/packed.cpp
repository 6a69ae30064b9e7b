#include "host/packed.h"

#include "helpers/params.h"

namespace b200_attn::host {

Launch Packed::list_sequences(const Setting& setting) const {
  const Packing packing = setting.problem.packing.value_or(Packing{});
  ListParams params;
  params.q = packing.q;
  params.kv = packing.kv;
  params.sequences_address = setting.address_of(sequences_);
  params.tickets_address = setting.address_of(setting.tickets);
  params.count = to_int32(listed_sequences(setting.problem));
  params.heads = to_int32(setting.problem.q_heads);
  params.item_rows = Divisor(setting.schedule.item_rows);
  const int64_t ctas = octaves_up_to(setting.schedule.key_tiles.value);
  return make_launch(setting.helper("list_sequences"), ctas, kRankingThreads, params);
}

void Packed::describe(const Setting& setting, AttentionParams& params) const {
  params.dealing.sequences_address = setting.address_of(sequences_);
  params.dealing.sequence_count = to_int32(listed_sequences(setting.problem));
  // The tensor maps and the log-sum-exp are seen in windows.
  params.q_len = params.kv_len = params.wrap = kWindowRows;
  params.lse = {setting.problem.lse_address, -kWindowRows, 1, setting.problem.q_len};
}

TensorMapArgs in_windows(TensorMapArgs map) {
  enum Dimension { kFeature, kRow, kHead, kWindow, kWrap };
  constexpr uint64_t kVanishingStride = uint64_t{1} << 34;  // times kWindowRows, it is 2^64
  const uint64_t row_bytes = map.stride_bytes[kRow - 1];
  map.sizes[kWindow] = map.sizes[kRow] + 1;
  map.stride_bytes[kWindow - 1] = row_bytes;
  map.sizes[kRow] = kWindowRows;
  map.sizes[kWrap] = kWindowRows + 1;
  map.stride_bytes[kWrap - 1] = kVanishingStride - row_bytes % kVanishingStride;
  map.overhangs = true;
  return map;
}

}  // namespace b200_attn::host
