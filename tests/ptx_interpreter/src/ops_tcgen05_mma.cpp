// tcgen05.mma and tcgen05.commit, for dense 8-bit and 16-bit operands, with 128 rows in each CTA.
//
// Each CTA of a pair has its own rows of A and D, and half of B's columns, at the same addresses.
#include <algorithm>

#include "launch.h"
#include "matrix.h"

namespace ptx {
namespace {

constexpr int kRows = TensorMemory::kRows;

constexpr uint32_t kAColumns = kMmaDepthBytes / sizeof(uint32_t);  // in tensor memory

enum class Kind { kF16, kF8f6f4, kI8 };

// The types that the codes 0 and 1 stand for. The codes of 6-bit and 4-bit types are not modelled.
ElementType element_type(Kind kind, uint32_t code) {
  if (kind == Kind::kF16) return code == 0 ? ElementType::kF16 : ElementType::kBf16;
  if (kind == Kind::kF8f6f4) return code == 0 ? ElementType::kE4m3 : ElementType::kE5m2;
  return code == 0 ? ElementType::kU8 : ElementType::kS8;
}

struct InstructionDescriptor {
  InstructionDescriptor(uint32_t bits, Kind kind, uint32_t ctas)
      : arithmetic{element_type(kind, bit_field(bits, 7, 3)),
                   element_type(kind, bit_field(bits, 10, 3))},
        negates(bit_field(bits, 13, 1) != bit_field(bits, 14, 1)),
        a_is_k_major(bit_field(bits, 15, 1) == 0),
        b_is_k_major(bit_field(bits, 16, 1) == 0),
        columns(8 * bit_field(bits, 17, 6)) {
    const auto require = [&](bool holds, const auto&... what) {
      if (!holds) fail("descriptor", "the instruction descriptor ", Hex{bits}, " has ", what...);
    };
    constexpr uint32_t kMustBeZero = 0x7 | 1U << 6 | 1U << 23 | 7U << 29;
    require((bits & kMustBeZero) == 0, "reserved or unmodelled bits");
    require(bit_field(bits, 7, 3) <= 1 && bit_field(bits, 10, 3) <= 1, "an unmodelled type");
    const bool saturates = bit_field(bits, 3, 1) == 1;
    if (kind == Kind::kI8) {
      require(bit_field(bits, 4, 2) == 2, "an accumulator that is not s32");
      require(bit_field(bits, 13, 2) == 0, "a negated integer operand");
      arithmetic.accumulation =
          saturates ? Accumulation::kSaturatingInteger : Accumulation::kWrappingInteger;
    } else {
      require(bit_field(bits, 4, 2) == 1, "an accumulator that is not f32");
      require(!saturates, "saturation, which is for integers");
    }
    require(kind != Kind::kF16 || arithmetic.a == arithmetic.b,
            "operands that are not both f16 or both bf16");
    require(16 * bit_field(bits, 24, 5) == kRows * ctas, "an M other than 128 for each CTA");
    // The ISA allows some steps of 8 as well, but CUTLASS refuses them for 128 rows.
    const bool needs_wide_halves = kind == Kind::kI8 || (kind == Kind::kF8f6f4 && !b_is_k_major);
    const int step = needs_wide_halves ? 16 * ctas : 16;
    require(columns >= step && columns <= 256 && columns % step == 0,
            "an N that is not a multiple of ", step, " up to 256");
  }

  Arithmetic arithmetic;
  bool negates;
  bool a_is_k_major;
  bool b_is_k_major;
  int columns;
};

struct MmaForm {
  Kind kind;
  Address accumulator;
  std::optional<Address> a_in_tmem;
  Reg a_descriptor;
  Reg b_descriptor;
  Reg instruction_descriptor;
  std::vector<Reg> disabled_lanes;
  Reg accumulates;
};

MmaStream& stream_of(Warp& warp, int lane) {
  const auto [entry, is_first] = warp.mma_streams.try_emplace(lane);
  if (is_first) entry->second.agent = warp.cluster.new_agent();
  return entry->second;
}

uint32_t matrix_address(const Warp& warp, const Address& operand, int lane) {
  const uint32_t address = warp.get(operand, lane);
  if (TensorMemory::row_of(address) != 0) fail("tmem", "an operand does not start at lane 0");
  return address;
}

void issue_mma(Warp& warp, int lane, const MmaForm& form) {
  for (const Reg reg : form.disabled_lanes) {
    if (warp.get(reg, lane) != 0) fail("unsupported", "disabled output lanes");
  }
  const std::vector<Cta*> group = warp.cta.group(warp.launch.kernel);
  const InstructionDescriptor shape(warp.get(form.instruction_descriptor, lane), form.kind,
                                    group.size());
  MmaStream& stream = stream_of(warp, lane);
  ++stream.issued;
  const auto add_access = [&](AccessKind kind) {
    return warp.add_async_access(kind, stream.agent, stream.issued);
  };

  Recorder shared_reader = warp.recorder(add_access(AccessKind::kMmaSharedRead), lane_bit(lane));
  const auto shared_matrix = [&](Reg descriptor, ElementType type, int rows, bool is_k_major) {
    const auto matrix =
        SharedMatrix::for_tcgen05(warp.get(descriptor, lane), type, rows, is_k_major);
    for (Cta* cta : group) matrix.record_read(*cta, shared_reader);
    return matrix;
  };
  const int b_columns = shape.columns / group.size();
  const SharedMatrix b =
      shared_matrix(form.b_descriptor, shape.arithmetic.b, b_columns, shape.b_is_k_major);
  std::optional<SharedMatrix> a;
  uint32_t a_address = 0;
  if (form.a_in_tmem) {
    if (!shape.a_is_k_major) fail("descriptor", "A in tensor memory must be K-major");
    a_address = matrix_address(warp, *form.a_in_tmem, lane);
    Recorder reader = warp.recorder(add_access(AccessKind::kMmaTmemRead), lane_bit(lane));
    for (Cta* cta : group) cta->tensor_memory.record(reader, a_address, kRows, kAColumns);
  } else {
    a = shared_matrix(form.a_descriptor, shape.arithmetic.a, kRows, shape.a_is_k_major);
  }

  const uint32_t d_address = matrix_address(warp, form.accumulator, lane);
  if (form.a_in_tmem && a_address < d_address + shape.columns &&
      d_address < a_address + kAColumns) {
    fail("tmem", "A overlaps the accumulator");
  }
  const bool accumulates = warp.get(form.accumulates, lane) != 0;
  const AccessId write = add_access(AccessKind::kMmaWrite);
  warp.launch.shadow[write].accumulator = shape.columns << 16 | d_address;
  warp.launch.shadow[write].depth = depth_of(shape.arithmetic.a);
  Recorder writer = warp.recorder(write, lane_bit(lane));
  writer.needs_value = accumulates;
  for (Cta* cta : group) cta->tensor_memory.record(writer, d_address, kRows, shape.columns);

  const auto multiply = [=] {
    std::vector<Panel> b_parts;
    for (Cta* cta : group) b_parts.push_back(b.load(*cta));
    for (Cta* cta : group) {
      TensorMemory& memory = cta->tensor_memory;
      Panel a_values =
          a ? a->load(*cta) : unpack_panel(memory.data(a_address), kRows, shape.arithmetic.a);
      if (shape.negates) std::ranges::transform(a_values, a_values.begin(), std::negate{});
      uint32_t* d = memory.data(d_address);
      if (!accumulates) std::fill_n(d, kRows * shape.columns, 0);
      for (const Panel& part : b_parts) {
        multiply_add(d, kRows, a_values.data(), kRows, kRows, part, shape.arithmetic);
        d += kRows * b_columns;
      }
    }
  };
  stream.last = warp.cluster.queue.issue({warp.site(), multiply, stream.last});
}

Kind take_kind(Decoder& decoder) {
  const std::string name = decoder.require_any({"kind::f16", "kind::f8f6f4", "kind::i8"});
  if (name != "kind::i8") return name == "kind::f16" ? Kind::kF16 : Kind::kF8f6f4;
  const std::string& target = decoder.kernel().target;
  if (!target.empty() && target != "sm_100a" && target != "sm_101a" && target != "sm_110a") {
    fail("unsupported", target, " has no kind::i8");
  }
  return Kind::kI8;
}

void decode_mma(Decoder& decoder) {
  take_cta_group(decoder);
  MmaForm form{.kind = take_kind(decoder), .accumulator = decoder.address()};
  if (decoder.peek().kind == Operand::kAddress) {
    form.a_in_tmem = decoder.address();
  } else {
    form.a_descriptor = decoder.source(kB64);
  }
  form.b_descriptor = decoder.source(kB64);
  form.instruction_descriptor = decoder.source(kB32);
  if (decoder.peek().kind == Operand::kVector) {
    form.disabled_lanes = decoder.sources(kB32);
    if (form.disabled_lanes.size() != 4 * decoder.kernel().cta_group)
      fail("unsupported", "this mask of lanes");
  }
  form.accumulates = decoder.source(kPred);
  const auto run = [=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) { issue_mma(warp, lane, form); });
  };
  decoder.emit(run, Flow::kYield);
}

void commit(Warp& warp, int lane, const Location& place) {
  if (place.cta == nullptr) fail("mbarrier", "the address is not in shared memory");
  MmaStream& stream = stream_of(warp, lane);
  const auto [entry, is_first] = stream.arrivals.try_emplace(place.cta->rank);
  MmaStream::Arrivals& arrivals = entry->second;
  if (is_first) arrivals.agent = warp.cluster.new_agent();
  const AccessId use =
      warp.add_async_access(AccessKind::kCommit, arrivals.agent, ++arrivals.issued);
  const auto barrier = Mbarrier::open(warp, lane_bit(lane), place, use);
  barrier->require_init_fence();
  Clock released;
  warp.release(lane_bit(lane), released);
  released.raise(stream.agent, stream.issued);
  released.raise(arrivals.agent, arrivals.issued);
  const bool is_remote = place.cta != &warp.cta;
  const auto arrive = [=, &arrivals, released = std::move(released)]() mutable {
    released.join(arrivals.phases_ended);
    if (is_remote) barrier->hold_for_cluster_waits(released);
    if (barrier->arrive(1, released, released.time_of(barrier->agent()))) {
      arrivals.phases_ended.raise(barrier->agent(), Mbarrier::end_of(barrier->phase() - 1));
    }
  };
  stream.last = warp.cluster.queue.issue({warp.site(), arrive, stream.last, barrier});
}

void decode_commit(Decoder& decoder) {
  take_cta_group(decoder);
  decoder.require({"mbarrier::arrive::one", "b64"});
  const Space space = take_space(decoder);
  const Address operand = decoder.address();
  std::optional<Reg> multicast;
  if (decoder.take("multicast::cluster")) multicast = decoder.source({Type::kBits, 16});
  const auto run = [=](Warp& warp, Mask active) {
    for_each_lane(active, [&](int lane) {
      const uint64_t address = warp.get(operand, lane);
      // The hardware looks only at the low half of a generic address.
      const bool is_bare = space == Space::kGeneric && address >> 32 == 0;
      if (is_bare && warp.launch.contracts.enforces("generic-address")) {
        fail("generic-address", "a shared address is given where a generic one belongs");
      }
      const Location place = warp.locate(is_bare ? Space::kShared : space, address, 8, lane, true);
      if (!multicast) return commit(warp, lane, place);
      const uint32_t offset = low_bits(place.address, kSharedRankShift);
      for_each_lane(warp.get(*multicast, lane), [&](int rank) {
        commit(warp, lane, warp.cluster.cta_of_rank(rank).locate_offset(offset, 8));
      });
    });
  };
  decoder.emit(run, Flow::kYield);
}

}  // namespace

void add_tcgen05_mma_opcodes(OpcodeTable& table) {
  table["tcgen05.mma"] = decode_mma;
  table["tcgen05.commit"] = decode_commit;
}

}  // namespace ptx
