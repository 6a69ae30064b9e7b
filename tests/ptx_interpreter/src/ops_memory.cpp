// Loads, stores, atomics and address conversions.
#include <algorithm>
#include <cstring>

#include "floats.h"
#include "launch.h"

namespace ptx {
namespace {

// Cache hints change no value.
bool take_cache_hints(Decoder& decoder) {
  decoder.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  decoder.take_any({"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  decoder.take_any({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  decoder.take_any({"L2::64B", "L2::128B", "L2::256B"});
  return decoder.take("L2::cache_hint");
}

// A strong access may meet others of its scope without a race. It orders nothing.
MemoryScope take_scope(Decoder& decoder) {
  const std::string name = decoder.take_any({"cta", "cluster", "gpu", "sys"});
  return name == "cta"       ? MemoryScope::kCta
         : name == "cluster" ? MemoryScope::kCluster
                             : MemoryScope::kGpu;
}

bool take_strong(Decoder& decoder) {
  return !decoder.take("weak") && !decoder.take_any({"volatile", "relaxed"}).empty();
}

AccessId add_scoped_access(Warp& warp, AccessKind kind, MemoryScope scope) {
  const AccessId access = warp.add_access(kind);
  warp.launch.shadow[access].scope = scope;
  return access;
}

bool is_global(const Warp& warp, Mask lanes, Space space, const Address& address) {
  return space == Space::kGlobal ||
         (space == Space::kGeneric && warp.get(address, first_lane(lanes)) >> kWindowShift == 0);
}

// Goes before an access whose result may depend on which cluster gets there first.
void emit_pause_if_global(Decoder& decoder, Space space, const Address& address) {
  if (space != Space::kGlobal && space != Space::kGeneric) return;
  decoder.emit(
      [=](Warp& warp, Mask active) {
        warp.cluster.wants_pause |= is_global(warp, active, space, address);
      },
      Flow::kYield);
}

void check_vector(Decoder& decoder, size_t count) {
  if (count > 1) decoder.require({"v" + std::to_string(count)});
}

void decode_ld(Decoder& decoder) {
  const Space space = take_space(decoder);
  const bool is_coherent = !decoder.take("nc");
  const bool has_policy = take_cache_hints(decoder);
  const bool is_strong = take_strong(decoder);
  const MemoryScope scope = take_scope(decoder);
  const Type type = decoder.take_type();
  const std::vector<Reg> results = decoder.destinations(type);
  check_vector(decoder, results.size());
  const Address address = decoder.address();
  if (has_policy) decoder.source(kB64);
  const uint32_t step = type.total_bits() / 8;
  const uint32_t bytes = step * results.size();
  const AccessKind kind = is_strong     ? AccessKind::kStrongLoad
                          : is_coherent ? AccessKind::kLoad
                                        : AccessKind::kNonCoherentLoad;
  if (is_strong) emit_pause_if_global(decoder, space, address);
  const auto run = [=](Warp& warp, Mask active) {
    AccessId access = 0;
    while (active != 0) {
      const int lane = first_lane(active);
      const Location from = warp.locate(space, warp.get(address, lane), bytes, lane, false);
      // Nothing races on a parameter, so one lane reads it for all that have its address.
      const Mask lanes = from.space == Space::kParam
                             ? active & warp.lanes_with(address.base, warp.get(address.base, lane))
                             : lane_bit(lane);
      if (from.cells != nullptr) {
        if (access == 0) access = add_scoped_access(warp, kind, scope);
        Recorder recorder = warp.recorder(access, lane_bit(lane));
        from.record(recorder, bytes);
      }
      for (size_t i = 0; i < results.size(); ++i) {
        uint64_t value = 0;
        std::memcpy(&value, from.data + i * step, step);
        warp.fill(results[i], lanes,
                  type.kind == Type::kSigned ? sign_extend(value, type.bits) : value);
      }
      active &= ~lanes;
    }
  };
  decoder.emit(run, is_strong ? Flow::kYield : Flow::kPlain);
}

using StoredBytes = std::array<uint8_t, 32>;

StoredBytes gather(const Warp& warp, int lane, const std::vector<Reg>& values, uint32_t step) {
  StoredBytes bytes;
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t value = warp.get(values[i], lane);
    std::memcpy(&bytes[i * step], &value, step);
  }
  return bytes;
}

void decode_st(Decoder& decoder) {
  const Space space = take_space(decoder);
  const bool has_policy = take_cache_hints(decoder);
  const bool is_strong = take_strong(decoder);
  const MemoryScope scope = take_scope(decoder);
  const Type type = decoder.take_type();
  const Address address = decoder.address();
  const std::vector<Reg> values = decoder.sources(type);
  check_vector(decoder, values.size());
  if (has_policy) decoder.source(kB64);
  const uint32_t step = type.total_bits() / 8;
  const uint32_t bytes = step * values.size();
  if (bytes > sizeof(StoredBytes)) fail("unsupported", "this width");
  decoder.emit([=](Warp& warp, Mask active) {
    const AccessId access =
        add_scoped_access(warp, is_strong ? AccessKind::kAtomic : AccessKind::kStore, scope);
    for_each_lane(active, [&](int lane) {
      const StoredBytes staged = gather(warp, lane, values, step);
      const Location to = warp.locate(space, warp.get(address, lane), bytes, lane, true);
      Recorder recorder = warp.recorder(access, lane_bit(lane));
      recorder.needs_value = false;
      recorder.stores_same = std::memcmp(to.data, staged.data(), bytes) == 0;
      to.record(recorder, bytes);
      std::memcpy(to.data, staged.data(), bytes);
    });
  });
}

// As a TMA load does, it stays open until its barrier's phase ends, and publishes only itself.
void start_async_store(Warp& warp, int lane, const Location& to, const Location& signal,
                       const StoredBytes& staged, uint32_t bytes) {
  if (warp.cluster.ctas.size() == 1) fail("launch", "st.async needs a cluster of several CTAs");
  if (to.cta != signal.cta) fail("mbarrier", "it is not in the destination's CTA");
  const std::array accesses = {warp.add_async_access(AccessKind::kBarrierUse, 0, kNever),
                               warp.add_async_access(AccessKind::kAsyncStore, 0, kNever)};
  const auto barrier = Mbarrier::open(warp, lane_bit(lane), signal, accesses[0]);
  barrier->require_init_fence();
  Recorder writer = warp.recorder(accesses[1], lane_bit(lane));
  to.record(writer, bytes);
  const auto land = [=, &warp, at_issue = warp.start_copy(lane)] {
    std::memcpy(to.cta->locate(to.address, bytes).data, staged.data(), bytes);
    warp.launch.shadow[accesses[1]].cluster_agent = barrier->mark_for_cluster_waits(warp.cluster);
    barrier->complete_bytes(bytes, at_issue, accesses);
  };
  warp.cluster.queue.issue({.site = warp.site(), .effect = land, .signals = barrier});
}

void decode_st_async(Decoder& decoder) {
  decoder.require({"mbarrier::complete_tx::bytes"});
  decoder.take_any({"weak", "cluster"});
  const Space space = decoder.take("shared::cluster") ? Space::kSharedCluster : Space::kGeneric;
  const Type type = decoder.take_type();
  const Address address = decoder.address();
  const std::vector<Reg> values = decoder.sources(type);
  check_vector(decoder, values.size());
  const Address barrier = decoder.address();
  const uint32_t step = type.total_bits() / 8;
  const uint32_t bytes = step * values.size();
  if (step < 4 || bytes > 16) fail("unsupported", "this width");
  const auto run = [=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      start_async_store(warp, lane, warp.locate(space, warp.get(address, lane), bytes, lane, true),
                        warp.locate(space, warp.get(barrier, lane), 8, lane, true),
                        gather(warp, lane, values, step), bytes);
    });
  };
  decoder.emit(run, Flow::kYield);
}

uint64_t apply_atomic(const std::string& operation, Type type, uint64_t old, uint64_t value) {
  if (operation == "exch") return value;
  if (operation == "and") return old & value;
  if (operation == "or") return old | value;
  if (operation == "xor") return old ^ value;
  if (operation == "add")
    return type == kF32 ? to_bits(to_float(old) + to_float(value)) : old + value;
  const bool is_less = type.kind == Type::kSigned
                           ? sign_extend(value, type.bits) < sign_extend(old, type.bits)
                           : value < old;
  return is_less == (operation == "min") ? value : old;
}

void decode_atomic(Decoder& decoder) {
  const Space space = take_space(decoder);
  decoder.take("relaxed");
  const MemoryScope scope = take_scope(decoder);
  const std::string operation =
      decoder.require_any({"add", "and", "or", "xor", "min", "max", "exch"});
  const Type type = decoder.take_type();
  if (type.is_float() && (type != kF32 || operation != "add")) fail("unsupported", "this type");
  const Reg result =
      decoder.opcode() == "atom" ? decoder.destination(type) : decoder.symbols().temporary(64);
  const Address address = decoder.address();
  const Reg operand = decoder.source(type);
  const uint32_t bytes = type.bits / 8;
  emit_pause_if_global(decoder, space, address);
  const auto run = [=](Warp& warp, Mask active) {
    warp.launch.global_atomics += is_global(warp, active, space, address);
    const AccessId access = add_scoped_access(warp, AccessKind::kAtomic, scope);
    for_each_lane(active, [&](int lane) {
      const Location place = warp.locate(space, warp.get(address, lane), bytes, lane, true);
      Recorder recorder = warp.recorder(access, lane_bit(lane));
      place.record(recorder, bytes);
      uint64_t old = 0;
      std::memcpy(&old, place.data, bytes);
      const uint64_t updated = apply_atomic(operation, type, old, warp.get(operand, lane));
      std::memcpy(place.data, &updated, bytes);
      warp.set(result, lane, old);
    });
  };
  decoder.emit(run, Flow::kYield);
}

void decode_cvta(Decoder& decoder) {
  const bool from_generic = decoder.take("to");
  const Space space = take_space(decoder);
  const uint64_t window = window_of(space == Space::kSharedCluster ? Space::kShared : space);
  decoder.require({"u64"});
  const Reg result = decoder.destination(kB64);
  const Address address = decoder.address(decoder.next());
  decoder.emit_scalar(result, {address.base}, [=](uint64_t base, uint64_t, uint64_t) {
    return base + address.offset + (from_generic ? -window : window);
  });
}

void decode_mapa(Decoder& decoder) {
  decoder.take("shared::cluster");
  const Type type = decoder.take_type();
  const Reg result = decoder.destination(type);
  const Address address = decoder.address(decoder.next());
  const Reg rank = decoder.source(kB32);
  decoder.emit([=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      const uint64_t rank_bits = warp.get(rank, lane) << kSharedRankShift;
      const uint64_t others = warp.get(address, lane) & ~(uint64_t{0xFF} << kSharedRankShift);
      warp.set(result, lane, others | rank_bits);
    });
  });
}

// A prefetch of a bad address does nothing, as on the GPU.
void decode_prefetch(Decoder& decoder) {
  take_space(decoder);
  decoder.require_any({"tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"});
  decoder.address();
  decoder.emit_nothing();
}

void decode_createpolicy(Decoder& decoder) {
  decoder.require({"fractional", "b64"});
  decoder.require_any({"L2::evict_last", "L2::evict_normal", "L2::evict_first"});
  decoder.destination(kB64);
  if (decoder.operands_left() > 0) decoder.source(kF32);
  decoder.emit_nothing();
}

}  // namespace

Space take_space(Decoder& decoder) {
  if (decoder.take("global")) return Space::kGlobal;
  if (decoder.take("shared") || decoder.take("shared::cta")) return Space::kShared;
  if (decoder.take("shared::cluster")) return Space::kSharedCluster;
  if (decoder.take("local")) return Space::kLocal;
  if (decoder.take("param") || decoder.take("param::entry")) return Space::kParam;
  return Space::kGeneric;
}

void add_memory_opcodes(OpcodeTable& table) {
  table["ld"] = decode_ld;
  table["st"] = decode_st;
  table["st.async"] = decode_st_async;
  table["atom"] = table["red"] = decode_atomic;
  table["cvta"] = decode_cvta;
  table["mapa"] = decode_mapa;
  table["prefetch"] = decode_prefetch;
  table["createpolicy"] = decode_createpolicy;
}

}  // namespace ptx
