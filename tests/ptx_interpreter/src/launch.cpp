#include "launch.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cluster_order.h"

namespace ptx {
namespace {

constexpr uint32_t kMaxThreads = 1024;
constexpr uint32_t kMaxClusterSize = 8;
constexpr uint32_t kMaxSharedBytes = 227 * 1024;
constexpr uint32_t kRegistersPerSm = 65536;

}  // namespace

Launch::Launch(const Kernel& kernel, const LaunchOptions& options, std::vector<uint8_t> parameters,
               GlobalMemory& memory, Contracts& contracts)
    : kernel(kernel),
      options(options),
      parameters(std::move(parameters)),
      memory(memory),
      contracts(contracts),
      shadow(kernel, contracts),
      random(options.seed) {
  check_limits();
}

void Launch::check_limits() const {
  const auto directive = [&](const char* name, uint32_t fallback) {
    const auto found = kernel.directives.find(name);
    return found == kernel.directives.end() ? fallback : found->second;
  };
  if (options.block == 0 || options.block > directive("maxntid", kMaxThreads) ||
      options.block != directive("reqntid", options.block)) {
    fail("launch", "the kernel does not accept ", options.block, " threads");
  }
  if (options.cluster == 0 || options.cluster > directive("maxclusterrank", kMaxClusterSize) ||
      options.cluster != directive("reqnctapercluster", options.cluster) || options.grid == 0 ||
      options.grid % options.cluster != 0) {
    fail("launch", "a grid of ", options.grid, " in clusters of ", options.cluster);
  }
  if (kernel.cta_group == 2 && options.cluster % 2 != 0) {
    fail("launch", "CTA pairs in clusters of ", options.cluster);
  }
  if (shared_bytes() > kMaxSharedBytes) fail("launch", shared_bytes(), " bytes of shared memory");
  if (round_up(options.registers, 8) * warps_per_cta() * kLanes > kRegistersPerSm) {
    fail("launch", options.block, " threads of ", options.registers, " registers");
  }
}

RegisterFiles Launch::take_register_files() {
  if (!spare_register_files_.empty()) {
    RegisterFiles files = std::move(spare_register_files_.back());
    spare_register_files_.pop_back();
    return files;
  }
  RegisterRow poison;
  std::memset(&poison, kPoisonByte, sizeof(poison));
  return RegisterFiles(size_t{options.cluster} * warps_per_cta() * kernel.row_count + 1, poison);
}

void Launch::run() {
  ClusterOrder order(options);
  std::map<uint32_t, Cluster> residents;
  while (const std::optional<uint32_t> index = order.next(global_atomics)) {
    if (!residents.contains(*index)) {
      residents.try_emplace(*index, *this, *index, take_register_files());
    }
    Cluster& cluster = residents.at(*index);
    if (run_until_pause(cluster)) continue;
    spare_register_files_.push_back(std::move(cluster.register_files));
    residents.erase(*index);
    order.on_end(*index);
  }
  memory.end_launch();
}

// Returns false if the cluster has ended instead.
bool Launch::run_until_pause(Cluster& cluster) {
  const bool at_random = options.schedule == Schedule::kRandom;
  while (at_random ? step_at_random(cluster)
                   : step_in_turn(cluster) || complete_most_wanted(cluster)) {
    if (std::exchange(cluster.wants_pause, false)) return true;
  }
  if (cluster.live_warps() > 0) {
    std::string waits;
    for (const Warp& warp : cluster.warps) waits += warp.describe_waits();
    fail("deadlock", "no warp can move", waits);
  }
  return false;
}

// The two fixed schedules go round the warps in opposite directions.
bool Launch::step_in_turn(Cluster& cluster) {
  const size_t count = cluster.warps.size();
  for (size_t tried = 0; tried < count; ++tried) {
    const size_t step = options.schedule == Schedule::kEager ? 1 + tried : count - tried;
    const size_t candidate = (cluster.current_warp + step) % count;
    if (cluster.warps[candidate].can_run()) {
      cluster.current_warp = candidate;
      cluster.warps[candidate].run();
      return true;
    }
  }
  return false;
}

bool Launch::complete_most_wanted(Cluster& cluster) {
  const std::vector<AsyncHandle>& pending = cluster.queue.pending();
  if (pending.empty()) return false;
  const auto wanted = std::ranges::find_if(pending, [](const AsyncHandle& operation) {
    return operation->signals != nullptr && operation->signals->parked_waiters > 0;
  });
  cluster.queue.complete(wanted == pending.end() ? pending.front() : *wanted);
  return true;
}

// Speeds differ by up to 2^12 and change now and then, so that one role can fall far behind.
bool Launch::step_at_random(Cluster& cluster) {
  const size_t count = cluster.warps.size();
  if (speeds_.empty() || random() % 512 == 0) {
    speeds_.resize(count + 1);
    for (double& speed : speeds_) speed = 1 << (random() % 13);
  }
  const std::vector<AsyncHandle>& pending = cluster.queue.pending();
  double total = 0;
  size_t choice = 0;
  for (size_t i = 0; i <= count; ++i) {
    if (i == count ? pending.empty() : !cluster.warps[i].can_run()) continue;
    total += speeds_[i];
    if (draw_fraction(random) * total < speeds_[i]) choice = i;
  }
  if (total == 0) return false;
  if (choice == count) {
    cluster.queue.complete(pending[random() % pending.size()]);
  } else {
    cluster.warps[choice].run();
  }
  return true;
}

}  // namespace ptx
