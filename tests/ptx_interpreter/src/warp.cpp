// Steps a warp. Lanes that part run alone, lowest address first, and join where they meet.
#include "warp.h"

#include <algorithm>

#include "launch.h"

namespace ptx {

Warp::Warp(Launch& launch, Cluster& cluster, Cta& cta, uint32_t index, uint32_t* file)
    : launch(launch),
      cluster(cluster),
      cta(cta),
      index(index),
      id(cta.rank * launch.warps_per_cta() + index),
      progress(cluster.new_agent()),
      at_release_fence(clocks),
      at_acquire_fence(clocks),
      at_tcgen05_fence(clocks),
      register_watch(launch, cluster.queue),
      register_limit(launch.options.registers),
      file_(file),
      local_memory_(size_t{launch.kernel.local_bytes} * kLanes, kPoisonByte),
      live_(low_bits(kAllLanes, launch.options.block - index * kLanes)) {
  fill_fixed_registers();
  add_fragment(0, live_);
}

void Warp::fill_fixed_registers() {
  for (const Constant& constant : launch.kernel.constants) {
    const uint64_t rank_bits = constant.is_shared_address ? cta.rank << kSharedRankShift : 0;
    fill(constant.reg, kAllLanes, constant.value | rank_bits);
  }
  const LaunchOptions& options = launch.options;
  for (const SpecialRegister& special : launch.kernel.special_registers) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t thread = index * kLanes + lane;
      set(special.reg, lane,
          special.value({thread, options.block, cta.index, options.grid, options.cluster}));
    }
  }
}

void Warp::fill(Reg reg, Mask lanes, uint64_t value) const {
  if (lanes != kAllLanes) {
    for_each_lane(lanes, [&](int lane) { set(reg, lane, value); });
  } else if (reg.bits == 64) {
    std::fill_n(reinterpret_cast<uint64_t*>(row(reg)), kLanes, value);
  } else {
    std::fill_n(row(reg), kLanes, low_bits(value, reg.bits));
  }
}

Mask Warp::lanes_with(Reg reg, uint64_t value) const {
  Mask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= Mask{get(reg, lane) == value} << lane;
  return lanes;
}

uint64_t Warp::get_uniform(Reg reg, Mask lanes) const {
  const uint64_t value = get(reg, first_lane(lanes));
  const Mask others = lanes & ~lanes_with(reg, value);
  if (others != 0) fail("divergence", "an operand differs in lane ", first_lane(others));
  return value;
}

Mask Warp::true_lanes(Reg predicate) const {
  const uint32_t* values = row(predicate);
  Mask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= (values[lane] & 1) << lane;
  return lanes;
}

Site Warp::site() const { return {launch.kernel.code[pc_].line, cta.index, index}; }

void Warp::add_fragment(uint32_t pc, Mask lanes, bool awaits_other_lanes) {
  if (lanes == 0) return;
  for (Fragment& fragment : fragments_) {
    if (fragment.pc == pc && !fragment.wait) {
      fragment.lanes |= lanes;
      fragment.awaits_other_lanes = false;
      return;
    }
  }
  fragments_.push_back({pc, lanes, awaits_other_lanes});
}

void Warp::jump(Mask lanes, uint32_t statement) {
  advancing_ &= ~lanes;
  add_fragment(launch.kernel.statement_starts[statement], lanes);
}

void Warp::wait(Mask lanes, Wait reason) {
  if (reason.is_over()) return reason.resume();
  advancing_ &= ~lanes;
  fragments_.push_back({pc_, lanes, false, std::move(reason)});
}

void Warp::exit(Mask lanes) {
  advancing_ &= ~lanes;
  live_ &= ~lanes;
  for (Fragment& fragment : fragments_) fragment.awaits_other_lanes = false;
  cta.on_exit(*this, lanes);
}

bool Warp::can_run() const {
  return std::ranges::any_of(fragments_, [](const Fragment& fragment) {
    return fragment.wait ? fragment.wait->is_over() : !fragment.awaits_other_lanes;
  });
}

void Warp::resume_fragments() {
  for (size_t i = 0; i < fragments_.size();) {
    if (!fragments_[i].wait || !fragments_[i].wait->is_over()) {
      ++i;
      continue;
    }
    const Fragment fragment = std::move(fragments_[i]);
    fragments_.erase(fragments_.begin() + i);
    pc_ = fragment.pc;
    fragment.wait->resume();
    add_fragment(pc_ + 1, fragment.lanes);
  }
}

void Warp::run() {
  try {
    resume_fragments();
    for (bool yielded = false; !yielded;) {
      auto next = fragments_.end();
      for (auto it = fragments_.begin(); it != fragments_.end(); ++it) {
        if (it->wait || it->awaits_other_lanes) continue;
        if (next == fragments_.end() || it->pc < next->pc) next = it;
      }
      if (next == fragments_.end()) break;
      const auto [pc, lanes] = std::pair(next->pc, next->lanes);
      fragments_.erase(next);
      cluster.count_step();
      yielded = run_fragment(pc, lanes);
    }
    if (!fragments_.empty() && std::ranges::all_of(fragments_, &Fragment::awaits_other_lanes)) {
      fail("divergence", "the lanes wait for each other at different places", describe_waits());
    }
  } catch (Finding& finding) {
    locate_finding(finding, launch.kernel, site());
    throw;
  }
}

bool Warp::has_converged(const Instruction& instruction, Mask lanes, Mask active) const {
  Mask needed = 0;
  if (instruction.convergence == Convergence::kMembers) {
    for_each_lane(active, [&](int lane) {
      const auto members = static_cast<Mask>(get(instruction.members, lane));
      if ((members & lane_bit(lane)) == 0) fail("divergence", "lane ", lane, " is not a member");
      needed |= members & live_;
    });
  } else {
    needed = instruction.convergence == Convergence::kWholeWarp ? kAllLanes : live_;
  }
  if ((needed & ~live_) != 0 || (needed & lanes & ~active) != 0) {
    fail("divergence", "only lanes ", Hex{active}, " of ", Hex{needed}, " execute it");
  }
  return (needed & ~active) == 0;
}

// Runs up to and including the next instruction that is not plain. Returns whether it yields.
bool Warp::run_fragment(uint32_t pc, Mask lanes) {
  const Instruction* const code = launch.kernel.code.data();
  const bool has_company = !fragments_.empty();
  uint32_t* counts = launch.options.counts;
  if (counts != nullptr) counts += cta.index * launch.kernel.opcodes.size();
  for (pc_ = pc;; ++pc_) {
    const Instruction& instruction = code[pc_];
    if (has_company && instruction.labelled && pc_ != pc) {
      add_fragment(pc_, lanes);
      return false;
    }
    Mask active = lanes;
    if (instruction.guard) {
      active &= true_lanes(*instruction.guard) ^ (instruction.guard_negated ? kAllLanes : 0);
      if (active == 0) continue;
    }
    if (instruction.convergence != Convergence::kNone &&
        !has_converged(instruction, lanes, active)) {
      add_fragment(pc_, lanes, true);
      return false;
    }
    if (counts != nullptr && instruction.statement) ++counts[*instruction.statement];
    if (register_watch.is_active()) register_watch.before(instruction);
    if (instruction.lanewise != nullptr) {
      instruction.lanewise(file_, instruction.rows, active);
      continue;
    }
    advancing_ = lanes;
    instruction.run(*this, active);
    if (instruction.flow != Flow::kPlain) {
      add_fragment(pc_ + 1, advancing_);
      return instruction.flow == Flow::kYield;
    }
  }
}

std::string Warp::describe_waits() const {
  std::string text;
  for (const Fragment& fragment : fragments_) {
    text += cat("\n  CTA ", cta.index, " warp ", index,
                fragment.lanes == kAllLanes ? "" : cat(" lanes ", Hex{fragment.lanes}), ", ",
                launch.kernel.quote(launch.kernel.code[fragment.pc].line), ": waits for ",
                fragment.wait ? fragment.wait->describe() : "its other lanes");
  }
  return text;
}

}  // namespace ptx
