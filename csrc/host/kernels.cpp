#include "host/kernels.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "helpers/params.h"
#include "sm100/config.h"
#include "sm90/config.h"

namespace b200_attn::host {
namespace {

struct Architecture {
  int arch;
  std::string_view family;
};

struct Row {
  std::string_view family;  // empty for a helper, which every family has
  Kernel kernel;
};

template <class Config>
Row attention_row(std::string_view family, std::string_view name) {
  static_assert(
      (Config::kHeadDim & (Config::kHeadDim - 1)) == 0 && Config::kHeadDim % kMergeFeatures == 0,
      "merge_splits finds a row and its features by a shift and a mask");
  Row row{family, {}};
  row.kernel.name = name;
  row.kernel.features = {Config::kOutputType, Config::kHeadDim, Config::kMasking, Config::kTuning,
                         Config::kPrecision};
  Geometry& geometry = row.kernel.geometry;
  geometry.threads = Config::kThreads;
  geometry.shared_bytes = Config::kSharedBytes;
  geometry.max_cluster = Config::kMaxCluster;
  geometry.pairs_mmas = Config::kPairsMmas;
  geometry.tile_rows = Config::kTileRows;
  geometry.cta_rows = Config::kQueryTiles * Config::kTileRows;
  geometry.group_rows = Config::kGroupRows;
  geometry.store_rows = Config::kWarpRows;
  geometry.mask_run = Config::Scores::kRun;
  geometry.entry_rows = Config::kEntrySlots > 0 ? Config::kEntryRows : 0;
  geometry.interleaves_keys = Config::Scores::kLanesPerRow > 1;
  return row;
}

Row helper_row(std::string_view name) {
  Row row;
  row.kernel.name = name;
  return row;
}

std::vector<Kernel> read_table() {
  std::vector<Architecture> architectures;
  std::vector<Row> rows;
#define ARCHITECTURE(arch, family, ...) architectures.push_back({arch, #family});
#define ATTENTION(family, name, ...) \
  rows.push_back(attention_row<family::Config<Variant<__VA_ARGS__>>>(#family, #name));
#define FOR_TESTS ATTENTION
#define HELPER(folder, name) rows.push_back(helper_row(#name));
#include "variants.def"
#undef HELPER
#undef FOR_TESTS
#undef ATTENTION
#undef ARCHITECTURE

  std::vector<Kernel> built;
  for (const auto& [arch, family] : architectures) {
    for (const Row& row : rows) {
      const std::string_view cubin = embedded_cubin(arch, row.kernel.name);
      if ((row.family.empty() || row.family == family) && !cubin.empty()) {
        Kernel kernel = row.kernel;
        kernel.index = static_cast<int>(built.size());
        kernel.arch = arch;
        kernel.cubin = cubin;
        built.push_back(kernel);
      }
    }
  }
  return built;
}

template <class Matches>
const Kernel* find_kernel(int arch, Matches matches) {
  for (const Kernel& kernel : kernels()) {
    if (kernel.arch == arch && matches(kernel)) {
      return &kernel;
    }
  }
  return nullptr;
}

}  // namespace

const Kernel* find_attention(int arch, const Features& wanted) {
  return find_kernel(arch, [&](const Kernel& kernel) {
    const std::optional<Features>& has = kernel.features;
    return has && has->dtype == wanted.dtype && has->head_dim == wanted.head_dim &&
           has->masking == wanted.masking && has->tuning == wanted.tuning &&
           has->precision == wanted.precision;
  });
}

const std::vector<Kernel>& kernels() {
  static const std::vector<Kernel> table = read_table();
  return table;
}

bool is_built_for(int arch) {
  return std::any_of(kernels().begin(), kernels().end(),
                     [&](const Kernel& kernel) { return kernel.arch == arch; });
}

const Kernel& helper_kernel(int arch, std::string_view name) {
  const Kernel* kernel = find_kernel(arch, [&](const Kernel& each) { return each.name == name; });
  if (kernel == nullptr) {
    throw std::logic_error("b200_attn: this build lacks the kernel " + std::string(name));
  }
  return *kernel;
}

}  // namespace b200_attn::host
