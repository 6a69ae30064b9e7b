// Hopper's warpgroup MMAs. Each is one operation of four warps: it starts when the last has issued
// it, and a wait by any of them proves that all its reads of shared memory are over.
#include <algorithm>

#include "launch.h"
#include "matrix.h"

namespace ptx {

struct GroupMma {
  int line;
  std::optional<SharedMatrix> a;
  SharedMatrix b;
  uint32_t issuers = 0;
  Clock known_to_all;
  Clock progress;
  Panel a_values;  // read when the first warp's share completes
  Panel b_values;
};

namespace {

constexpr int kGroupRows = 64;
constexpr int kWarpRows = kGroupRows / kWarpsPerGroup;

struct MmaForm {
  int columns = 0;
  Arithmetic arithmetic;
  int shape = 0;  // a number that tells N and K
  std::vector<Reg> accumulator;
  std::vector<Reg> a_fragment;  // empty if A is in shared memory
  Reg a_descriptor;
  Reg b_descriptor;
  Reg accumulates;
  bool negates = false;
  bool a_is_k_major = true;
  bool b_is_k_major = true;
};

Warpgroup& group_of(const Warp& warp) { return warp.cta.warpgroups[warp.index / kWarpsPerGroup]; }

// Adds the warp to the operation that its warpgroup is issuing, and starts it if it is the last.
std::shared_ptr<GroupMma> join_group(Warp& warp, GroupMma mine) {
  Warpgroup& group = group_of(warp);
  const size_t position = warp.register_watch.issued() - group.mmas_started;
  const SharedClock known = warp.clocks.known_to_all(kAllLanes);
  if (position == group.open_mmas.size()) {
    mine.known_to_all = *known;
    group.open_mmas.push_back(std::make_shared<GroupMma>(mine));
  }
  const std::shared_ptr<GroupMma> mma = group.open_mmas[position];
  if (mma->a != mine.a || mma->b != mine.b) {
    fail("divergence", "it differs from what another warp of the warpgroup issued, ",
         warp.launch.kernel.quote(mma->line));
  }
  if (mma->line != mine.line && warp.launch.contracts.enforces("wgmma-same-instruction")) {
    fail("wgmma-same-instruction", "another warp of the warpgroup issued this product at ",
         warp.launch.kernel.quote(mma->line));
  }
  mma->known_to_all.meet(*known);
  mma->progress.raise(warp.progress, warp.time++);
  group.unwaited_mmas[warp.index % kWarpsPerGroup].push_back(mma);
  if (++mma->issuers < kWarpsPerGroup) return mma;

  group.open_mmas.pop_front();
  const AccessId read =
      warp.add_async_access(AccessKind::kMmaSharedRead, group.mma_agent, ++group.mmas_started);
  Recorder recorder(warp.launch.shadow, read, kAllLanes,
                    std::make_shared<Clock>(std::move(mma->known_to_all)));
  if (mma->a) mma->a->record_read(warp.cta, recorder);
  mma->b.record_read(warp.cta, recorder);
  return mma;
}

void issue_mma(Warp& warp, const std::shared_ptr<const MmaForm>& form) {
  const auto matrix = [&](Reg descriptor, ElementType type, int rows, bool is_k_major) {
    return SharedMatrix::for_wgmma(warp.get_uniform(descriptor, kAllLanes), type, rows, is_k_major);
  };
  GroupMma mine{
      .line = warp.site().line,
      .b = matrix(form->b_descriptor, form->arithmetic.b, form->columns, form->b_is_k_major)};
  Panel own_a;
  if (form->a_fragment.empty()) {
    mine.a = matrix(form->a_descriptor, form->arithmetic.a, kGroupRows, form->a_is_k_major);
  } else {
    own_a = load_a_fragment(warp, form->a_fragment, form->arithmetic.a);
  }
  const bool accumulates = warp.get_uniform(form->accumulates, kAllLanes) != 0;
  const std::shared_ptr<GroupMma> mma = join_group(warp, std::move(mine));

  const auto multiply = [=, &warp, own_a = std::move(own_a)] {
    if (mma->b_values.empty()) {
      if (mma->a) mma->a_values = mma->a->load(warp.cta);
      mma->b_values = mma->b.load(warp.cta);
      if (form->negates)
        std::ranges::transform(mma->b_values, mma->b_values.begin(), std::negate{});
    }
    if (!accumulates) {
      for (const Reg reg : form->accumulator) std::fill_n(warp.row(reg), kLanes, 0);
    }
    const float* a =
        mma->a ? &mma->a_values[warp.index % kWarpsPerGroup * kWarpRows] : own_a.data();
    accumulate_fragment(warp, form->accumulator, a, mma->a ? kGroupRows : kWarpRows, mma->b_values,
                        form->arithmetic);
  };
  warp.register_watch.accumulate_as(form->shape, form->accumulator);
  warp.register_watch.issue({warp.site(), multiply}, form->accumulator, form->a_fragment);
}

bool take_flag(Decoder& decoder, int64_t if_false, int64_t if_true) {
  const int64_t value = decoder.literal();
  if (value != if_false && value != if_true) fail("unsupported", "the operand ", value);
  return value == if_true;
}

Arithmetic take_arithmetic(Decoder& decoder) {
  using enum ElementType;
  if (decoder.require_any({"f32", "s32"}) == "s32") {
    const auto take = [&] { return decoder.require_first({"s8", "u8"}) == "s8" ? kS8 : kU8; };
    return {take(), take(),
            decoder.take("satfinite") ? Accumulation::kSaturatingInteger
                                      : Accumulation::kWrappingInteger};
  }
  if (const std::string half = decoder.take_any({"bf16", "f16"}); !half.empty()) {
    decoder.require({half});
    const ElementType type = half == "bf16" ? kBf16 : kF16;
    return {type, type};
  }
  const auto take = [&] {
    return decoder.require_first({"e4m3", "e5m2"}) == "e4m3" ? kE4m3 : kE5m2;
  };
  return {take(), take(), Accumulation::kHopperFp8};
}

void decode_mma(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  const auto form = std::make_shared<MmaForm>();
  form->arithmetic = take_arithmetic(decoder);
  const ElementType type = form->arithmetic.a;
  const bool is_integer = type == ElementType::kS8 || type == ElementType::kU8;
  form->accumulator = decoder.destinations(kB32);
  form->columns = 2 * form->accumulator.size();
  form->shape = form->columns << 8 | depth_of(type);
  decoder.require({cat("m64n", form->columns, "k", depth_of(type))});
  if (decoder.peek().kind == Operand::kVector) {
    form->a_fragment = decoder.sources(kB32);
    if (form->a_fragment.size() != 4) fail("unsupported", "an A fragment of this size");
  } else {
    form->a_descriptor = decoder.source(kB64);
  }
  if (form->columns % 8 != 0 || form->columns > 256) fail("unsupported", "this shape");
  if (is_integer && form->columns > 32 && form->columns % 16 != 0) {
    fail("unsupported", "an integer wgmma's N must be 8, 24 or a multiple of 16");
  }
  form->b_descriptor = decoder.source(kB64);
  form->accumulates = decoder.source(kPred);
  if (!is_integer) {
    form->negates = take_flag(decoder, 1, -1);
    form->negates ^= take_flag(decoder, 1, -1);
  }
  if (bytes_of(type) == 2) {  // 8-bit operands are always K-major
    if (form->a_fragment.empty()) form->a_is_k_major = !take_flag(decoder, 0, 1);
    form->b_is_k_major = !take_flag(decoder, 0, 1);
  }
  decoder.kernel().uses_wgmma = true;
  decoder
      .emit([form](Warp& warp, Mask) { issue_mma(warp, form); }, Flow::kPlain,
            Convergence::kWholeWarp)
      .is_wgmma = true;
}

void wait_for_groups(Warp& warp, size_t may_remain) {
  if (warp.wgmma_groups.size() <= may_remain) return;
  warp.wgmma_groups.erase(warp.wgmma_groups.begin(), warp.wgmma_groups.end() - may_remain - 1);
  const uint32_t count = warp.wgmma_groups.front();
  warp.wgmma_groups.pop_front();
  Warpgroup& group = group_of(warp);
  const auto finish = [=, &warp, &group] {
    warp.register_watch.retire(count);
    Clock finished;
    auto& unwaited = group.unwaited_mmas[warp.index % kWarpsPerGroup];
    for (; unwaited.size() > warp.register_watch.issued() - count; unwaited.pop_front()) {
      finished = unwaited.front()->progress;
    }
    finished.raise(group.mma_agent, count);
    warp.acquire(kAllLanes, finished);
  };
  warp.wait(kAllLanes, {[=, &group] { return group.mmas_started >= count; },
                        [] { return "the rest of its warpgroup to issue a wgmma"; }, finish});
}

void decode_wait_group(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  const auto may_remain = static_cast<size_t>(decoder.literal());
  decoder.emit([=](Warp& warp, Mask) { wait_for_groups(warp, may_remain); }, Flow::kYield,
               Convergence::kWholeWarp);
}

void decode_commit_group(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  decoder.emit([](Warp& warp, Mask) { warp.wgmma_groups.push_back(warp.register_watch.issued()); },
               Flow::kYield, Convergence::kWholeWarp);
}

void decode_fence(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  decoder.emit([](Warp& warp, Mask) { warp.register_watch.fence(); }, Flow::kPlain,
               Convergence::kWholeWarp);
}

}  // namespace

void add_wgmma_opcodes(OpcodeTable& table) {
  table["wgmma.mma_async"] = decode_mma;
  table["wgmma.wait_group"] = decode_wait_group;
  table["wgmma.commit_group"] = decode_commit_group;
  table["wgmma.fence"] = decode_fence;
}

}  // namespace ptx
