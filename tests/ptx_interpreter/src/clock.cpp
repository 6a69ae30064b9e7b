#include "clock.h"

#include <algorithm>

namespace ptx {
namespace {

void grow(std::vector<uint32_t>& times, size_t size) {
  if (times.size() < size) times.resize(size);
}

void take_later(std::vector<uint32_t>& times, const std::vector<uint32_t>& other) {
  grow(times, other.size());
  std::transform(other.begin(), other.end(), times.begin(), times.begin(), std::ranges::max);
}

}  // namespace

bool Clock::is_empty() const {
  return std::ranges::all_of(planes_, [](const auto& times) { return times.empty(); });
}

bool Clock::covers(Plane plane, uint32_t warp, Mask lanes, uint32_t time) const {
  for (; lanes != 0; lanes &= lanes - 1) {
    if (get(plane, warp * kLanes + first_lane(lanes)) < time) return false;
  }
  return true;
}

void Clock::raise(Agent agent, uint32_t time) {
  grow(planes_[kAgents], agent + 1);
  planes_[kAgents][agent] = std::max(planes_[kAgents][agent], time);
}

void Clock::raise(Plane plane, uint32_t warp, Mask lanes, uint32_t time) {
  grow(planes_[plane], (warp + 1) * kLanes);
  for_each_lane(lanes, [&](int lane) { planes_[plane][warp * kLanes + lane] = time; });
}

void Clock::promote(Plane plane) { take_later(planes_[plane], planes_[kOrdered]); }

void Clock::promote(Plane plane, uint32_t first_warp, uint32_t warps) {
  const std::vector<uint32_t>& ordered = planes_[kOrdered];
  const size_t end = std::min<size_t>((first_warp + warps) * kLanes, ordered.size());
  grow(planes_[plane], end);
  for (size_t i = first_warp * kLanes; i < end; ++i) {
    planes_[plane][i] = std::max(planes_[plane][i], ordered[i]);
  }
}

Clock Clock::extract(Plane plane) {
  Clock result;
  result.planes_[plane].swap(planes_[plane]);
  return result;
}

void Clock::join(const Clock& other) {
  for (int plane = 0; plane < kPlaneCount; ++plane)
    take_later(planes_[plane], other.planes_[plane]);
}

void Clock::join_agents(const Clock& other) {
  take_later(planes_[kAgents], other.planes_[kAgents]);
}

void Clock::meet(const Clock& other) {
  for (int plane = 0; plane < kPlaneCount; ++plane) {
    std::vector<uint32_t>& times = planes_[plane];
    const std::vector<uint32_t>& others = other.planes_[plane];
    times.resize(std::min(times.size(), others.size()));
    std::transform(times.begin(), times.end(), others.begin(), times.begin(), std::ranges::min);
  }
}

Mask LaneClocks::sharing_with_first(Mask lanes) const {
  if (std::has_single_bit(lanes)) return lanes;
  const Clock* first = clocks_[first_lane(lanes)].get();
  Mask group = 0;
  for (int lane = 0; lane < kLanes; ++lane) group |= Mask{clocks_[lane].get() == first} << lane;
  return group & lanes;
}

SharedClock LaneClocks::known_to_all(Mask lanes) const {
  const SharedClock& first = clocks_[first_lane(lanes)];
  lanes &= ~sharing_with_first(lanes);
  if (lanes == 0) return first;
  auto common = std::make_shared<Clock>(*first);
  for (; lanes != 0; lanes &= ~sharing_with_first(lanes)) common->meet((*this)[first_lane(lanes)]);
  return common;
}

void LaneClocks::add_to(Clock& total, Mask lanes) const {
  for (; lanes != 0; lanes &= ~sharing_with_first(lanes)) total.join((*this)[first_lane(lanes)]);
}

void LaneClocks::assign(Mask lanes, const SharedClock& clock) {
  for_each_lane(lanes, [&](int lane) { clocks_[lane] = clock; });
}

void LaneClocks::assign(Mask lanes, const LaneClocks& other) {
  for_each_lane(lanes, [&](int lane) { clocks_[lane] = other.clocks_[lane]; });
}

}  // namespace ptx
