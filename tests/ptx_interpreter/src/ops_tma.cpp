// Tiled TMA loads and stores, and bulk groups.
#include <cstring>

#include "launch.h"
#include "tensor_map.h"

namespace ptx {
namespace {

struct BoxOperand {
  Address map;
  std::vector<Reg> coordinates;
};

struct Box {
  uint64_t map_begin;  // the address of the map's first element
  uint32_t bytes;
  std::vector<BoxPiece> pieces;
};

BoxOperand take_box(Decoder& decoder) {
  const Operand& operand = decoder.next();
  if (operand.kind != Operand::kAddress || operand.parts.size() != 2) fail("unsupported", "a box");
  BoxOperand box{decoder.address(operand.parts[0]), decoder.sources(operand.parts[1], kB32)};
  decoder.require({std::to_string(box.coordinates.size()) + "d"});
  return box;
}

void take_cache_policy(Decoder& decoder) {
  if (decoder.take("L2::cache_hint")) decoder.source(kB64);
}

Box read_box(Warp& warp, int lane, const BoxOperand& operand, uint64_t shared_address) {
  constexpr uint32_t kMapAlignment = 64;
  const uint64_t map_address = warp.get(operand.map, lane);
  warp.locate(Space::kGeneric, map_address + kMapAlignment, kMapAlignment, lane, false);
  const Location place = warp.locate(Space::kGeneric, map_address, kMapAlignment, lane, false);
  if (place.space != Space::kParam && place.space != Space::kGlobal) {
    fail("tensor-map", "it is neither a parameter nor in global memory");
  }
  TensorMap map;
  std::memcpy(&map, place.data, sizeof(map));
  map.validate();
  if (map.rank != operand.coordinates.size()) fail("tensor-map", "it has rank ", map.rank);
  // A swizzle pattern repeats after eight rows. A smaller box may fill any part of one.
  const uint32_t pattern_bytes = 8 * map.swizzle_bytes;
  const uint32_t alignment = map.box_bytes() < pattern_bytes ? 128 : std::max(128U, pattern_bytes);
  if (shared_address % alignment != 0) {
    fail("misaligned", "shared address ", Hex{shared_address}, " is no multiple of ", alignment);
  }
  warp.require_previous_grid_done(lane);
  std::array<int32_t, kMaxRank> corner{};
  for (uint32_t i = 0; i < map.rank; ++i) corner[i] = warp.get(operand.coordinates[i], lane);
  return {map.address, map.box_bytes(),
          split_box(map, corner, low_bits(shared_address, kSharedRankShift))};
}

// Its accesses stay open until it has landed, since only then is its barrier's phase known.
void start_load(Warp& warp, int lane, const Box& box, Cta& target, const Location& signal) {
  const Mask self = lane_bit(lane);
  const std::array accesses = {warp.add_async_access(AccessKind::kBarrierUse, 0, kNever),
                               warp.add_async_access(AccessKind::kTmaRead, 0, kNever),
                               warp.add_async_access(AccessKind::kTmaWrite, 0, kNever)};
  const auto barrier = Mbarrier::open(warp, self, signal, accesses[0]);
  barrier->require_init_fence();
  Recorder reader = warp.recorder(accesses[1], self);
  Recorder writer = warp.recorder(accesses[2], self);
  for (const BoxPiece& piece : box.pieces) {
    target.locate_offset(piece.shared_offset, piece.bytes).record(writer, piece.bytes);
    if (piece.global_address == 0) continue;
    warp.launch.memory.locate(piece.global_address, piece.bytes, false).record(reader, piece.bytes);
  }
  const auto land = [=, &target, at_issue = warp.start_copy(lane)] {
    for (const BoxPiece& piece : box.pieces) {
      uint8_t* data = target.locate_offset(piece.shared_offset, piece.bytes).data;
      if (piece.global_address == 0) {
        std::memset(data, 0, piece.bytes);
      } else {
        std::memcpy(data, reinterpret_cast<const void*>(piece.global_address), piece.bytes);
      }
    }
    barrier->complete_bytes(box.bytes, at_issue, accesses);
  };
  warp.cluster.queue.issue({.site = warp.site(), .effect = land, .signals = barrier});
}

void decode_load(Decoder& decoder) {
  const Space space = decoder.require_any({"shared::cluster", "shared::cta"}) == "shared::cta"
                          ? Space::kShared
                          : Space::kSharedCluster;
  // A load for a pair may signal the barrier of its destination's peer.
  const bool is_for_pair = decoder.take_any({"cta_group::1", "cta_group::2"}) == "cta_group::2";
  const Address destination = decoder.address();
  const BoxOperand operand = take_box(decoder);
  const Address barrier = decoder.address();
  const std::optional<Reg> multicast = decoder.take("multicast::cluster")
                                           ? std::optional(decoder.source({Type::kBits, 16}))
                                           : std::nullopt;
  take_cache_policy(decoder);
  const auto run = [=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      const Location tile = warp.locate(space, warp.get(destination, lane), 1, lane, true);
      const Location signal = warp.locate(is_for_pair ? Space::kSharedCluster : space,
                                          warp.get(barrier, lane), 8, lane, true);
      const uint32_t rank_bit = is_for_pair ? 1 : 0;  // that the barrier's address decides
      if ((tile.cta->rank | rank_bit) != (signal.cta->rank | rank_bit)) {
        fail("mbarrier", "it is not in the destination's ", is_for_pair ? "pair" : "CTA");
      }
      const Box box = read_box(warp, lane, operand, tile.address);
      // An H100 faults if that memory is not mapped, even when all of the box's is.
      if (!warp.launch.memory.contains(box.map_begin)) {
        fail("tensor-map", "a load's map begins at ", Hex{box.map_begin}, ", in no buffer");
      }
      const Mask ranks = multicast ? warp.get(*multicast, lane) : lane_bit(tile.cta->rank);
      for_each_lane(ranks, [&](int rank) {
        Cta& target = warp.cluster.cta_of_rank(rank);
        Cta& signalled =
            warp.cluster.cta_of_rank((rank & ~rank_bit) | (signal.cta->rank & rank_bit));
        start_load(warp, lane, box, target,
                   signalled.locate_offset(low_bits(signal.address, kSharedRankShift), 8));
      });
    });
  };
  decoder.emit(run, Flow::kYield);
}

void start_store(Warp& warp, int lane, Box box) {
  const auto [entry, is_first] = warp.bulk_groups.try_emplace(lane);
  BulkGroups& groups = entry->second;
  if (is_first) groups = {warp.cluster.new_agent(), warp.cluster.new_agent()};
  const uint32_t group = groups.committed + 1;
  Recorder reader = warp.recorder(
      warp.add_async_access(AccessKind::kTmaRead, groups.reads_done, group), lane_bit(lane));
  Recorder writer = warp.recorder(
      warp.add_async_access(AccessKind::kTmaWrite, groups.writes_done, group), lane_bit(lane));
  std::erase_if(box.pieces, [](const BoxPiece& piece) { return piece.global_address == 0; });
  for (const BoxPiece& piece : box.pieces) {
    warp.cta.locate_offset(piece.shared_offset, piece.bytes).record(reader, piece.bytes);
    warp.launch.memory.locate(piece.global_address, piece.bytes, true).record(writer, piece.bytes);
  }
  const auto copy = [pieces = std::move(box.pieces), &cta = warp.cta] {
    for (const BoxPiece& piece : pieces) {
      std::memcpy(reinterpret_cast<void*>(piece.global_address),
                  cta.locate_offset(piece.shared_offset, piece.bytes).data, piece.bytes);
    }
  };
  groups.copies.emplace_back(group, warp.cluster.queue.issue({warp.site(), copy}));
}

void decode_store(Decoder& decoder) {
  decoder.require({"shared::cta", "bulk_group"});
  const BoxOperand operand = take_box(decoder);
  const Address source = decoder.address();
  take_cache_policy(decoder);
  const auto run = [=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      const Location tile = warp.locate(Space::kShared, warp.get(source, lane), 1, lane, false);
      start_store(warp, lane, read_box(warp, lane, operand, tile.address));
    });
  };
  decoder.emit(run, Flow::kYield);
}

void commit_groups(Warp& warp, Mask active) {
  for (auto& [lane, groups] : warp.bulk_groups) groups.committed += (active >> lane) & 1;
}

void wait_for_groups(Warp& warp, Mask active, uint32_t may_remain, bool reads_only) {
  for (auto& [lane, groups] : warp.bulk_groups) {
    if ((active & lane_bit(lane)) == 0 || groups.committed <= may_remain) continue;
    const uint32_t done = groups.committed - may_remain;
    for (; !groups.copies.empty() && groups.copies.front().first <= done;
         groups.copies.pop_front()) {
      warp.cluster.queue.complete(groups.copies.front().second);
    }
    warp.learn(lane_bit(lane), groups.reads_done, done);
    if (!reads_only) warp.learn(lane_bit(lane), groups.writes_done, done);
  }
}

void decode_bulk(Decoder& decoder) {
  decoder.require({"bulk"});
  if (decoder.take("commit_group")) {
    decoder.emit(commit_groups);
    return;
  }
  if (decoder.take("wait_group")) {
    const bool reads_only = decoder.take("read");
    const auto may_remain = static_cast<uint32_t>(decoder.literal());
    decoder.emit(
        [=](Warp& warp, Mask active) { wait_for_groups(warp, active, may_remain, reads_only); });
    return;
  }
  decoder.require({"tensor", "global"});
  decoder.take("tile");
  if (decoder.take("prefetch")) {
    decoder.require({"L2"});
    take_box(decoder);
    take_cache_policy(decoder);
    return decoder.emit_nothing();
  }
  decoder.take("mbarrier::complete_tx::bytes") ? decode_load(decoder) : decode_store(decoder);
}

}  // namespace

void add_tma_opcodes(OpcodeTable& table) { table["cp.async"] = decode_bulk; }

}  // namespace ptx
