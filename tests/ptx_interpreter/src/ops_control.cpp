// Branches, exits, assertions, fences, and the instructions that manage a warp's resources.
#include "launch.h"

namespace ptx {
namespace {

void decode_bra(Decoder& decoder) {
  decoder.take("uni");
  const uint32_t target = decoder.symbols().label(decoder.next().text, decoder.scope());
  decoder.emit([=](Warp& warp, Mask active) { warp.jump(active, target); }, Flow::kBranch);
}

void decode_brx(Decoder& decoder) {
  decoder.take("uni");
  const Reg choice = decoder.source(kB32);
  const auto targets = decoder.symbols().branch_targets(decoder.next().text, decoder.scope());
  decoder.emit(
      [=](Warp& warp, Mask active) {
        for_each_lane(active, [&](int lane) {
          const uint64_t index = warp.get(choice, lane);
          if (index >= targets.size()) fail("out-of-bounds", "branch target ", index);
          warp.jump(lane_bit(lane), targets[index]);
        });
      },
      Flow::kBranch);
}

void decode_exit(Decoder& decoder) {
  decoder.take("uni");
  decoder.emit([](Warp& warp, Mask active) { warp.exit(active); }, Flow::kYield);
}

void decode_trap(Decoder& decoder) {
  decoder.emit([](Warp&, Mask active) { fail("trap", "lanes ", Hex{active}, " trap"); });
}

Operand argument(const Operand& name) { return {.text = cat('[', name.text, ']')}; }

void decode_st_param(Decoder& decoder) {
  const Type type = decoder.take_type();
  const Operand& address = decoder.next();
  if (address.kind != Operand::kAddress) fail("unsupported", "an address");
  const Reg to = decoder.destination(argument(address.parts[0]), type);
  if (address.parts[0].offset != 0 || to.bits != type.total_bits()) {
    fail("unsupported", "a store to a part of an argument");
  }
  decoder.emit_scalar(to, {decoder.source(type)},
                      [](uint64_t value, uint64_t, uint64_t) { return value; });
}

// The system call __assertfail(message, file, line, function, size of a character).
void decode_call(Decoder& decoder) {
  decoder.take("uni");
  if (decoder.next().text != "__assertfail") {
    fail("unsupported", "a call of anything but __assertfail");
  }
  const Operand& list = decoder.next();
  if (list.kind != Operand::kList || list.parts.size() != 5) fail("unsupported", "these arguments");
  const Reg message = decoder.source(argument(list.parts[0]), kB64);
  decoder.emit([=](Warp& warp, Mask active) {
    const Kernel& kernel = warp.launch.kernel;
    const int lane = first_lane(active);
    const uint64_t address = warp.get(message, lane);
    if (!kernel.is_in_strings(address)) fail("unsupported", "a message that is not a literal");
    fail("assertion", "lane ", lane, " fails: ", &kernel.strings[address - kStringsStart]);
  });
}

void decode_nanosleep(Decoder& decoder) {
  decoder.require({"u32"});
  decoder.source(kB32);
  decoder.emit([](Warp&, Mask) {}, Flow::kYield);
}

void decode_griddepcontrol(Decoder& decoder) {
  if (decoder.require_any({"wait", "launch_dependents"}) != "wait") return decoder.emit_nothing();
  decoder.emit([](Warp& warp, Mask active) { warp.learn(active, kPreviousGrid, 1); });
}

void fence_mbarrier_inits(Warp& warp, Mask lanes) {
  Clock known;
  warp.clocks.add_to(known, lanes);
  Clock fenced;
  for (const auto& [address, barrier] : warp.cta.mbarriers) {
    if (known.time_of(barrier->agent()) < Mbarrier::kInitialised) continue;
    barrier->init_is_fenced = true;
    fenced.raise(barrier->agent(), Mbarrier::kInitialised);
  }
  warp.at_release_fence.update(lanes, [&](Clock& clock) { clock.join(fenced); });
}

void fence_proxy(Warp& warp, Mask lanes) {
  warp.clocks.update(lanes, [&](Clock& clock) {
    clock.promote(Clock::kProxyFenced);
    clock.raise(Clock::kProxyFenced, warp.id, lanes, warp.time);
  });
  ++warp.time;
  fence_mbarrier_inits(warp, lanes);
}

// It completes the acquire pattern of an earlier wait, and starts a release pattern.
void widen_at_fence(Warp& warp, Mask lanes) {
  for (Mask rest = lanes; rest != 0;) {
    const Mask group = warp.at_acquire_fence.sharing_with_first(rest);
    warp.acquire(group, warp.at_acquire_fence[first_lane(group)]);
    rest &= ~group;
  }
  warp.clocks.update(lanes, [&](Clock& clock) {
    warp.widen_to_cluster(clock);
    clock.raise(Clock::kClusterWide, warp.id, lanes, warp.time);
  });
}

void fence_memory(Warp& warp, Mask lanes, bool reaches_cluster) {
  if (reaches_cluster) widen_at_fence(warp, lanes);
  fence_mbarrier_inits(warp, lanes);
  warp.at_release_fence.assign(lanes, warp.clocks);
  warp.at_release_fence.update(
      lanes, [&](Clock& clock) { clock.raise(Clock::kOrdered, warp.id, lanes, warp.time); });
  ++warp.time;
}

void decode_fence(Decoder& decoder) {
  if (decoder.take("mbarrier_init")) {
    decoder.require({"release", "cluster"});
    decoder.emit(fence_mbarrier_inits);
  } else if (decoder.take("proxy")) {
    decoder.require({"async"});
    decoder.take_any({"shared::cta", "shared::cluster"});
    decoder.emit(fence_proxy);
  } else {
    decoder.take_any({"acq_rel", "sc"});
    const bool is_wide = decoder.require_any({"cta", "cluster", "gpu", "gl", "sys"}) != "cta";
    decoder.emit([=](Warp& warp, Mask active) { fence_memory(warp, active, is_wide); });
  }
}

// All four warps must make the same changes, and synchronise between one and the next.
void check_with_warpgroup(Warp& warp, uint32_t limit) {
  auto& changes = warp.cta.warpgroups[warp.index / kWarpsPerGroup].register_changes;
  const uint32_t number = warp.register_changes++;
  if (number == changes.size()) changes.push_back({limit});
  if (changes[number].limit != limit) {
    fail("registers", "another warp of this warpgroup asked for ", changes[number].limit);
  }
  changes[number].progress.emplace_back(warp.progress, warp.time);
  if (number == 0) return;
  const auto& before = changes[number - 1].progress;
  bool is_synchronised = before.size() == kWarpsPerGroup;
  for (const auto& [agent, time] : before) is_synchronised &= warp.clocks[0].time_of(agent) >= time;
  if (!is_synchronised && warp.launch.contracts.enforces("setmaxnreg-sync")) {
    fail("setmaxnreg-sync", "the warpgroup has not synchronised since its last setmaxnreg");
  }
}

void set_register_limit(Warp& warp, bool increases, uint32_t limit) {
  if (warp.launch.options.registers == 0) fail("launch", "the register count at entry is unknown");
  if (warp.launch.warps_per_cta() < round_up(warp.index + 1, kWarpsPerGroup)) {
    fail("registers", "this warpgroup is not whole");
  }
  const uint32_t current = round_up(warp.register_limit, 8);
  if (limit < 24 || limit > 256 || limit % 8 != 0 ||
      (increases ? limit < current : limit > current)) {
    fail("registers", "it cannot go from ", current, " registers to ", limit);
  }
  check_with_warpgroup(warp, limit);
  uint32_t& spare = warp.cta.spare_registers;
  warp.register_limit = limit;
  warp.wait(kAllLanes, {[=, &spare] { return spare + current >= limit; },
                        [=, &spare] {
                          return cat(limit - current, " more registers a thread; the pool has ",
                                     spare);
                        },
                        [=, &spare] { spare += current - limit; }});
}

void decode_setmaxnreg(Decoder& decoder) {
  const bool increases = decoder.require_any({"inc", "dec"}) == "inc";
  decoder.require({"sync", "aligned", "u32"});
  const auto limit = static_cast<uint32_t>(decoder.literal());
  decoder.emit([=](Warp& warp, Mask) { set_register_limit(warp, increases, limit); }, Flow::kYield,
               Convergence::kWholeWarp);
}

}  // namespace

void add_control_opcodes(OpcodeTable& table) {
  table["bra"] = decode_bra;
  table["brx.idx"] = decode_brx;
  table["ret"] = table["exit"] = decode_exit;
  table["trap"] = decode_trap;
  table["st.param"] = decode_st_param;
  table["call"] = decode_call;
  table["nanosleep"] = decode_nanosleep;
  table["griddepcontrol"] = decode_griddepcontrol;
  table["fence"] = table["membar"] = decode_fence;
  table["setmaxnreg"] = decode_setmaxnreg;
}

}  // namespace ptx
