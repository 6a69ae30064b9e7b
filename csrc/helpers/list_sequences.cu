// Turns the offsets of packed sequences into the list of Sequences, those with the most keys first.
//
// Offsets must be in order and within their tensor, but for an unused tail of zeros or -1, which
// stands for empty sequences. Any others fail an assertion. The rows before the first offset and
// after the last make two more Sequences, which have no keys and so give zeros.
#include <cassert>

#include "helpers/params.h"
#include "helpers/ranking.cuh"
#include "helpers/tickets.cuh"

namespace b200_attn {
namespace {

__device__ __forceinline__ int given_offset(const Offsets& offsets, int index) {
  return ptx::global_pointer<const int>(offsets.address)[index * offsets.stride];
}

__device__ __forceinline__ int read_offset(const Offsets& offsets, int index) {
  return max(given_offset(offsets, index), 0);
}

// What a thread finds in its run of offsets. The first offset that falls begins the tail.
struct RunCheck {
  __device__ __forceinline__ RunCheck(const Offsets& offsets, const Run& run, int count) {
#pragma unroll 1
    for (int index = run.begin; index < min(run.end, count); ++index) {
      const int offset = given_offset(offsets, index);
      const bool is_filler = offset == 0 || offset == -1;
      has_fallen |= offset < (index > 0 ? given_offset(offsets, index - 1) : 0);
      is_legal_alone &= has_fallen ? is_filler : offset <= offsets.total;
      is_all_filler &= is_filler;
    }
  }

  __device__ __forceinline__ void require_legal(bool is_in_tail, const char* message) const {
    if (!(is_in_tail ? is_all_filler : is_legal_alone))
      __assert_fail(message, "b200_attn", 0, "attention_varlen");
  }

  bool has_fallen = false;
  bool is_legal_alone = true;
  bool is_all_filler = true;
};

// The whole CTA calls it.
__device__ __forceinline__ void check_offsets(const ListParams& params, const Run& run) {
  const RunCheck q(params.q, run, params.count - 1);
  const RunCheck kv(params.kv, run, params.count - 1);
  constexpr int kKeyUnit = 2 * kRankingThreads;  // so that one sum counts both kinds of fall
  const int falls = sum_cta(q.has_fallen + kv.has_fallen * kKeyUnit).before;
  q.require_legal(
      falls % kKeyUnit != 0,
      "cu_seq_q must be in order and within the rows of query, but for a tail of 0 or -1");
  kv.require_legal(
      falls >= kKeyUnit,
      "cu_seq_k must be in order and within the rows of key, but for a tail of 0 or -1");
}

// Sequence 0 is that of the leading rows, so sequence i ends at offset i.
__device__ __forceinline__ int query_end(const ListParams& params, int index) {
  return index == params.count - 1 ? params.q.total : read_offset(params.q, index);
}

// Calls visit(sequence, octave) for this thread's run, whose first row is `q_begin`.
template <class Visit>
__device__ __forceinline__ void for_each_sequence(const ListParams& params, const Run& run,
                                                  int q_begin, Visit visit) {
#pragma unroll 1
  for (int index = run.begin; index < run.end; ++index) {
    Sequence sequence{};
    sequence.q_end = max(query_end(params, index), q_begin);
    sequence.q_len = sequence.q_end - q_begin;
    sequence.items_per_head = params.item_rows.divide(sequence.q_len + params.item_rows.value - 1);
    if (index > 0 && index < params.count - 1) {
      sequence.kv_end = read_offset(params.kv, index);
      sequence.kv_len = max(sequence.kv_end - read_offset(params.kv, index - 1), 0);
    }
    visit(sequence, octave_of((sequence.kv_len + kKeyTile - 1) / kKeyTile));
    q_begin = sequence.q_end;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kRankingThreads)
    list_sequences(const __grid_constant__ ListParams params) {
  const Run run(params.count);
  ptx::follow_previous_kernel();
  zero_tickets(params.tickets_address);

  int q_end = 0;
#pragma unroll 1
  for (int index = run.begin; index < run.end; ++index)
    q_end = max(q_end, query_end(params, index));
  const int q_begin = scan_cta(q_end, [](int a, int b) { return max(a, b); }).before;
  check_offsets(params, run);

  Placement in_list;
  Placement in_jobs;
  for_each_sequence(params, run, q_begin, [&](const Sequence& sequence, int octave) {
    in_list.count(octave, 1);
    in_jobs.count(octave, sequence.items_per_head * params.heads);
  });

  Sequence* next = ptx::global_pointer<Sequence>(params.sequences_address) + in_list.start();
  int jobs = in_jobs.start();
  for_each_sequence(params, run, q_begin, [&](Sequence sequence, int octave) {
    if (octave != own_octave()) return;
    jobs += sequence.items_per_head * params.heads;
    sequence.end_job = jobs;
    *next++ = sequence;
  });
}

}  // namespace b200_attn
