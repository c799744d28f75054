// The kernels around the loops, and how many teams each is started with.
#pragma once

#include <atomic>
#include <type_traits>

#include "wavefront.cuh"

// The shared memory that each of two blocks on a multiprocessor can have. The driver takes 1 KB.
constexpr int kHalfOfShared = (FRNN_SHARED_BYTES - 1024) / 2;

// A kernel runs one loop, or the two of a wavefront with half of its teams each. `Second` waits for
// `First`.
template <class First, class Second = First>
struct Kernel {
  using Loop = First;
  using Follower = Second;
  static constexpr int kLayers = std::is_same_v<First, Second> ? 1 : 2;
  static constexpr int kNeeded =
      most(sizeof(typename First::Shared), sizeof(typename Second::Shared));
  // By asking for more than half, a wavefront keeps its blocks on separate multiprocessors.
  static constexpr int kBytes = kLayers == 1 ? kNeeded : most(kNeeded, kHalfOfShared + 1024);
  static constexpr bool kFits = kBytes <= FRNN_SHARED_BYTES && (kLayers == 1 || kWavefrontPays);
  static constexpr bool kSpins = kLayers > 1 || kTeam == Team::kInGrid;

  typename Loop::Arrays arrays[kLayers];
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    time_loop(const __grid_constant__ Kernel kernel, Shape shape, Scratch scratch) {
  if (Kernel::kLayers == 1 || blockIdx.x < gridDim.x / 2) {
    typename Kernel::Loop{kernel.arrays[0], shape, scratch}.run();
  } else if constexpr (Kernel::kLayers > 1) {
    shape.first_team -= gridDim.x / (2 * kBlocks);
    typename Kernel::Follower{kernel.arrays[1], shape, scratch}.run();
  }
}

// The kernel of one layer with slots for five tiles or so, or as many as shared memory has room
// for, beside a second block if that can fit at all. One block has no use for a second slot.
template <template <int, int> class Loop, int kAbreast,
          int kSlots = kBlocks == 1 ? 1 : divide_up(5, kAbreast * kHalves)>
auto with_most_slots() {
  using Candidate = Kernel<Loop<kAbreast, kSlots>>;
  constexpr bool kTwoFit = kThreads <= 128 && Kernel<Loop<kAbreast, 1>>::kBytes <= kHalfOfShared;
  constexpr int kRoom = kTwoFit ? kHalfOfShared : FRNN_SHARED_BYTES;
  if constexpr (kSlots == 1 || Candidate::kBytes <= kRoom)
    return Candidate{};
  else
    return with_most_slots<Loop, kAbreast, kSlots - 1>();
}

template <template <int, int> class Loop, int kAbreast = 1>
using OneLayer = decltype(with_most_slots<Loop, kAbreast>());

// The driver starts a cluster only whole, and a cooperative grid only if all of it is resident,
// whatever else runs on the card. So no block can wait for one that has yet to start.
template <class Kernel>
struct Config : cudaLaunchConfig_t {
  cudaLaunchAttribute attributes[2];

  Config(cudaStream_t stream, int teams, bool cooperative)
      : cudaLaunchConfig_t{dim3(teams * kBlocks), dim3(kThreads), Kernel::kBytes, stream,
                           attributes} {
    if (kTeam == Team::kCluster) {
      attributes[numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[numAttrs++].val.clusterDim = {kBlocks, 1, 1};
    }
    if (cooperative) {
      attributes[numAttrs].id = cudaLaunchAttributeCooperative;
      attributes[numAttrs++].val.cooperative = 1;
    }
  }
};

#define FRNN_TRY(call) \
  if (cudaError_t error = (call)) return error

// How many teams the card holds at once for each layer. FRNN_MOST_BLOCKS lets it stand in for a
// smaller card. Each is asked once; under pmap, one thread for each calls this at the same time.
template <class Kernel>
cudaError_t count_teams(int& teams) {
  constexpr int kMostDevices = 64;
  static std::atomic<int> known[kMostDevices];
  int device, processors, blocks;
  FRNN_TRY(cudaGetDevice(&device));
  if (device < kMostDevices && (teams = known[device])) return cudaSuccess;

  const auto kernel = time_loop<Kernel>;
  const Config<Kernel> config(nullptr, 1, false);
  FRNN_TRY(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::kBytes));
  if (kTeam == Team::kCluster) {
    FRNN_TRY(cudaOccupancyMaxActiveClusters(&teams, kernel, &config));
  } else {
    FRNN_TRY(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    FRNN_TRY(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kThreads, Kernel::kBytes));
    teams = blocks * processors / kBlocks;
  }
#ifdef FRNN_MOST_BLOCKS
  teams = least(teams, FRNN_MOST_BLOCKS / kBlocks);
#endif
  teams /= Kernel::kLayers;
  if (device < kMostDevices) known[device] = teams;
  return teams > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
}

// If the kernel spins, `scratch` has room for a Scratch::Counts and any trays for each tile.
template <class Kernel>
cudaError_t launch(cudaStream_t stream, const Kernel& kernel, Shape shape, void* scratch) {
  if constexpr (Kernel::kFits) {
    int resident;
    FRNN_TRY(count_teams<Kernel>(resident));
    // A batch too large for the resident teams takes several waves of them, as few as it can.
    const int needed = shape.tiles / Kernel::Loop::kTiles;
    const auto teams_with = [&](int slots) { return shape.members * divide_up(needed, slots); };
    const int waves = divide_up(teams_with(Kernel::Loop::kMostSlots), resident);
    int slots = 1;
    while (teams_with(slots) > waves * resident) ++slots;
    shape.teams = divide_up(needed, slots);

    const int teams = teams_with(slots), tiles = shape.members * shape.tiles;
    auto* counts = static_cast<Scratch::Counts*>(scratch);
    if (Kernel::kSpins) FRNN_TRY(cudaMemsetAsync(counts, 0, tiles * sizeof(*counts), stream));
    const int at_once = Kernel::kSpins ? resident : teams;
    for (shape.first_team = 0; shape.first_team < teams; shape.first_team += at_once) {
      const int now = least(at_once, teams - shape.first_team);
      const Config<Kernel> config(stream, now * Kernel::kLayers, Kernel::kSpins);
      FRNN_TRY(cudaLaunchKernelEx(&config, time_loop<Kernel>, kernel, shape,
                                  Scratch{counts, counts + tiles}));
    }
    return cudaSuccess;
  } else {
    return cudaErrorLaunchOutOfResources;
  }
}

// Tiles go two abreast once they outnumber the teams, where that pays.
template <template <int, int> class Loop>
cudaError_t launch_layer(cudaStream_t stream, const typename Loop<1, 1>::Arrays& arrays,
                         Shape shape, void* scratch) {
  using Abreast = OneLayer<Loop, Loop<1, 1>::kPaysAbreast ? 2 : 1>;
  if constexpr (Abreast::kFits) {
    int teams;
    FRNN_TRY(count_teams<OneLayer<Loop>>(teams));
    if (shape.tiles % 2 == 0 && shape.members * shape.tiles > teams) {
      return launch(stream, Abreast{arrays}, shape, scratch);
    }
  }
  return launch(stream, OneLayer<Loop>{arrays}, shape, scratch);
}
