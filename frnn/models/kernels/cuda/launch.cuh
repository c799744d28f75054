// The kernels around the loops, and how many teams each is started with.
#pragma once

#include <atomic>

#include "mailbox.cuh"

template <class Loop>
struct OneLayer {
  using First = Loop;
  static constexpr int kLayers = 1;
  typename Loop::Mailbox::Storage mail;
  typename Loop::Shared shared;

  __device__ void run(const typename Loop::Arrays* arrays, Shape shape, Scratch scratch) {
    Loop{arrays[0], typename Loop::Schedule(shape), shared, {mail}}.run(scratch);
  }
};

template <class Lower, class Upper>
struct Wavefront {
  using First = Lower;
  static constexpr int kLayers = 2;
  typename Lower::Mailbox::Storage mail;
  typename Lower::Shared lower;
  typename Upper::Shared upper;

  __device__ void run(const typename Lower::Arrays* arrays, Shape shape, Scratch scratch) {
    if (threadIdx.x < kThreads) {
      Lower{arrays[0], typename Lower::Schedule(shape), lower, {mail}}.run(scratch);
    } else {
      Upper{arrays[1], typename Upper::Schedule(shape), upper, {mail}}.run(scratch);
    }
  }
};

// A `Block`, one of the two above, is both a block's shared memory and its program.
template <class Block>
constexpr bool kFits =
    sizeof(Block) <= FRNN_SHARED_BYTES && (Block::kLayers == 1 || kTeam != Team::kInGrid);

template <class Block>
struct Layers {
  typename Block::First::Arrays arrays[Block::kLayers];
};

// 256 threads on a multiprocessor leave each 255 registers.
template <class Block>
__global__ void __launch_bounds__(Block::kLayers * kThreads, 2 / Block::kLayers)
    time_loop(const __grid_constant__ Layers<Block> layers, Shape shape, Scratch scratch) {
  ptx::shared_memory<Block>().run(layers.arrays, shape, scratch);
}

// The driver starts a cluster only whole, and a cooperative grid only if all of it is resident,
// whatever else runs on the card. So no block can wait for one that has yet to start.
template <class Block>
struct Config : cudaLaunchConfig_t {
  cudaLaunchAttribute together{};

  Config(cudaStream_t stream, int teams)
      : cudaLaunchConfig_t{dim3(teams * kBlocks), dim3(Block::kLayers * kThreads), sizeof(Block),
                           stream, &together, kTeam != Team::kOneBlock} {
    if (kTeam == Team::kCluster) {
      together.id = cudaLaunchAttributeClusterDimension;
      together.val.clusterDim = {kBlocks, 1, 1};
    } else {
      together.id = cudaLaunchAttributeCooperative;
      together.val.cooperative = 1;
    }
  }
};

#define FRNN_TRY(call) \
  if (cudaError_t error = (call)) return error

// How many teams the card holds at once. FRNN_MOST_BLOCKS lets it stand in for a smaller card.
// Each is asked once; under pmap, one thread for each calls this at the same time.
template <class Block>
cudaError_t count_teams(int& teams) {
  constexpr int kMostDevices = 64;
  static std::atomic<int> known[kMostDevices];
  int device, processors, blocks;
  FRNN_TRY(cudaGetDevice(&device));
  if (device < kMostDevices && (teams = known[device])) return cudaSuccess;

  const auto kernel = time_loop<Block>;
  const Config<Block> config(nullptr, 1);
  FRNN_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Block)));
  if (kTeam == Team::kCluster) {
    FRNN_TRY(cudaOccupancyMaxActiveClusters(&teams, kernel, &config));
  } else {
    FRNN_TRY(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    FRNN_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, config.blockDim.x,
                                                           sizeof(Block)));
    teams = blocks * processors / kBlocks;
  }
#ifdef FRNN_MOST_BLOCKS
  teams = least(teams, FRNN_MOST_BLOCKS / kBlocks);
#endif
  if (device < kMostDevices) known[device] = teams;
  return teams > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
}

// `scratch` has the mailbox's kScratchBytes for each tile of each member.
template <class Block>
cudaError_t launch(cudaStream_t stream, const Layers<Block>& layers, Shape shape, void* scratch) {
  if constexpr (kFits<Block>) {
    constexpr int kMostSlots = Block::First::Schedule::kMostSlots;
    int resident;
    FRNN_TRY(count_teams<Block>(resident));
    // A batch too large for the resident teams takes several waves of them, as few as it can.
    const int needed = shape.tiles / Block::First::kAbreast;
    const auto teams_with = [&](int slots) { return shape.members * divide_up(needed, slots); };
    const int waves = divide_up(teams_with(kMostSlots), resident);
    int slots = 1;
    while (teams_with(slots) > waves * resident) ++slots;
    shape.teams = divide_up(needed, slots);

    const int teams = teams_with(slots), tiles = shape.members * shape.tiles;
    auto* counts = static_cast<Scratch::Count*>(scratch);
    if (kTeam == Team::kInGrid) FRNN_TRY(cudaMemsetAsync(counts, 0, tiles * sizeof(*counts), stream));
    const int at_once = kTeam == Team::kInGrid ? resident : teams;
    for (shape.first_team = 0; shape.first_team < teams; shape.first_team += at_once) {
      const Config<Block> config(stream, least(at_once, teams - shape.first_team));
      FRNN_TRY(cudaLaunchKernelEx(&config, time_loop<Block>, layers, shape,
                                  Scratch{counts, counts + tiles}));
    }
    return cudaSuccess;
  } else {
    return cudaErrorLaunchOutOfResources;
  }
}

#ifndef FRNN_CROWD
#define FRNN_CROWD (kTeam == Team::kCluster ? 2 : 1)
#endif
// Tiles go two abreast if there are more than this many for each team.
constexpr int kCrowded = FRNN_CROWD;

template <template <int> class Loop>
cudaError_t launch_layer(cudaStream_t stream, const typename Loop<1>::Arrays& arrays, Shape shape,
                         void* scratch) {
  using Single = OneLayer<Loop<1>>;
  using Double = OneLayer<Loop<2>>;
  if constexpr (kTeam != Team::kOneBlock && kFits<Double>) {
    int teams;
    FRNN_TRY(count_teams<Single>(teams));
    if (shape.tiles % 2 == 0 && shape.members * shape.tiles > kCrowded * teams) {
      return launch<Double>(stream, {arrays}, shape, scratch);
    }
  }
  return launch<Single>(stream, {arrays}, shape, scratch);
}
