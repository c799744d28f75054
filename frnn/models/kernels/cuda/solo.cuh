// The time loop for scoring many sequences, where what counts is work done rather than latency.
//
// With a tile for every multiprocessor, a team has nothing to gain from sharing its tiles out.
// Here one block serves a tile alone. A warp owns several groups, and the weights fill the
// multiprocessor: as many as fit lie in registers, and the rest in shared memory.
//
// A narrow input is *folded* in: it is multiplied here, like 16 more units of the hidden state,
// which saves writing its share of the sums to global memory and reading it back.
#pragma once

#include <algorithm>

#include "cell.cuh"

namespace solo {

constexpr bool kFits = kWidth <= 200;  // in registers and shared memory together
constexpr int kWarps = 8;              // leaves a thread 255 registers
constexpr int kThreads = kWarps * kLanes;
constexpr int kSpan = 16;       // columns in one product, and features of a folded input
constexpr int kMostHeld = 18;   // slices in a warp's registers; more leave too few to load ahead
constexpr int kStepsAhead = 3;  // enough to cover the latency of memory; 0 turns fetching ahead off

// The groups are dealt to the warps in rounds, of which the last may not reach every warp.
constexpr int kRounds = divide_up(kGroups, kWarps);
constexpr int kFullRounds = kGroups / kWarps;
constexpr int kHiddenSlices = divide_up(kWidth, kSpan);

// A slice is a group's weights in 16 columns. Of each two gates, a lane has four pairs.
using Fragment = uint4;
using Slice = Fragment[kGates / 2][kLanes];

struct Arrays {
  const uint2* inputs;   // 16 bits: (steps, batch, 16) if folded, else forward.cuh's `projected`
  const uint2* clear;    // as in forward.cuh, and so are the bias, the states and the output
  const Slice* weights;  // (groups, slices): those of the hidden state, then a folded input's
  const float* bias;
  const float* first_hidden;
  const float* first_memory;
  Pair* output;
  float* last_hidden;
  float* last_memory;
};

template <bool kFolded>
struct Loop {
  static constexpr int kSlices = kHiddenSlices + kFolded;
  static constexpr int kInputs = kTile * (kFolded ? kSpan / 4 : kWidth);  // of a tile
  // A warp keeps in registers the slices that it needs first, while the others are on their way.
  static constexpr int kHeld = std::min(kMostHeld, kFullRounds* kSlices);

  struct Shared {
    Slice weights[std::max(kGroups * kSlices - kWarps * kHeld, 1)];
    float4 bias[kWidth];
    Square hidden[2][4 * divide_up(kGroups, 4)];  // in alternation, so one barrier a step is enough
  };

  const Arrays& arrays;
  const Shape shape;
  Shared& shared = ptx::shared_memory<Shared>();
  const int lane = threadIdx.x % kLanes;
  const int warp = threadIdx.x / kLanes;
  const int member = blockIdx.y;
  const int tile = member * shape.tiles + blockIdx.x;  // among the states of all members
  Fragment held[std::max(kHeld, 1)][kGates / 2];
  float2 hiddens[kRounds], memories[kRounds];
  uint2 clear, features, projected[kRounds][2];  // the step's inputs
  float2 sums[kRounds][kGates];

  __device__ void run() {
    for (int step = 0; step < kStepsAhead; ++step) fetch_ahead(step);
    for (int square = kGroups + warp; square < 4 * divide_up(kGroups, 4); square += kWarps) {
      shared.hidden[0][square][lane] = shared.hidden[1][square][lane] = 0;
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (has(round)) load(round);
    }
    // Two loops, since a branch within one would keep the last round from overlapping the others.
    has(kFullRounds) ? serve<kRounds>() : serve<kFullRounds>();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!has(round)) continue;
      place_in(round).write(arrays.last_hidden, tile, hiddens[round]);
      place_in(round).write(arrays.last_memory, tile, memories[round]);
    }
  }

  // All steps, for a warp that has so many groups.
  template <int kOwn>
  __device__ void serve() {
    int step = 0;
    do {
      fetch<kOwn>(step);  // before the barrier, or the compiler would put it off until needed
      ptx::sync_block();
      fetch_ahead(step + kStepsAhead);
      if constexpr (kOwn > 0) advance<kOwn>(step);
    } while (++step < shape.steps);
  }

  __device__ bool has(int round) const {
    return round < kFullRounds || (round < kRounds && round * kWarps + warp < kGroups);
  }

  __device__ Place place_in(int round) const {
    const int group = round * kWarps + warp;
    return {int(threadIdx.x), lane, warp, 0, group, group * kGroup + lane / 4};
  }

  // The tile's index in an array whose members, steps and batch are taken as one axis.
  __device__ size_t tile_at(int step) const {
    return (member * shape.steps + step) * shape.tiles + blockIdx.x;
  }

  // Where a lane's weights lie. Only the lane itself reads them, so no barrier is needed.
  __device__ Fragment& fragment(int round, int slice, int half) {
    const int turn = slice * kFullRounds + round;
    if (round < kFullRounds && turn < kHeld) return held[turn][half];
    const int index =
        round < kFullRounds ? turn * kWarps + warp : place_in(round).group * kSlices + slice;
    return shared.weights[index - kWarps * kHeld][half][lane];
  }

  __device__ void load(int round) {
    const Place place = place_in(round);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int half = 0; half < kGates / 2; ++half) {
        fragment(round, slice, half) =
            __ldg(&arrays.weights[(member * kGroups + place.group) * kSlices + slice][half][lane]);
      }
    }
    if (place.sequence == 0) {
      const float* bias = &arrays.bias[member * kGates * kWidth + place.unit];
      shared.bias[place.unit] = {bias[0], bias[kWidth], bias[2 * kWidth], bias[3 * kWidth]};
    }
    const float2 hidden = place.read(arrays.first_hidden, tile);
    shared.hidden[0][place.group][lane] = ptx::pack(hidden.x, hidden.y);
    memories[round] = place.read(arrays.first_memory, tile);
  }

  // Only as far as the L2 cache, whose latency a step's products hide.
  __device__ void fetch_ahead(int step) const {
    if (threadIdx.x != kThreads - 1 || step >= shape.steps || !kStepsAhead) return;
    ptx::prefetch(&arrays.inputs[tile_at(step) * kInputs], kInputs * sizeof(uint2));
    ptx::prefetch(&arrays.clear[tile_at(step) * (kTile / 2)], kTile * sizeof(int));
  }

  template <int kOwn>
  __device__ void fetch(int step) {
    const uint2* inputs = &arrays.inputs[tile_at(step) * kInputs];
    clear = arrays.clear[tile_at(step) * (kTile / 2) + lane % 4];
    if constexpr (kFolded) features = inputs[lane];
#pragma unroll
    for (int round = 0; round < (kFolded ? 0 : kOwn); ++round) {
      projected[round][0] = inputs[place_in(round).element(0)];
      projected[round][1] = inputs[place_in(round).element(0) + kWidth];
    }
  }

  // One step of the warp's groups, side by side, so that their products overlap.
  template <int kOwn>
  __device__ void advance(int step) {
#pragma unroll
    for (int round = 0; round < kOwn; ++round) {
      const float4 bias = shared.bias[place_in(round).unit];
      sums[round][0] = {bias.x, bias.x}, sums[round][1] = {bias.y, bias.y};
      sums[round][2] = {bias.z, bias.z}, sums[round][3] = {bias.w, bias.w};
    }
    Pair squares[4];
#pragma unroll
    for (int slice = 0; slice < kHiddenSlices; ++slice) {
      const Square* four = &shared.hidden[step & 1][2 * slice];
      if (slice % 2 == 0) ptx::load_transposed(squares, &four[lane / 8][4 * (lane % 8)]);
      multiply<kOwn>(slice, squares[2 * (slice % 2)], squares[2 * (slice % 2) + 1]);
    }
    if constexpr (kFolded) multiply<kOwn>(kHiddenSlices, features.x, features.y);
#pragma unroll
    for (int round = 0; round < kOwn; ++round) {
      if constexpr (!kFolded) add_projected(sums[round], projected[round][0], projected[round][1]);
      finish(step, round, sums[round]);
    }
  }

  template <int kOwn>
  __device__ void multiply(int slice, Pair first, Pair second) {
#pragma unroll
    for (int round = 0; round < kOwn; ++round) {
#pragma unroll
      for (int half = 0; half < kGates / 2; ++half) {
        ptx::multiply_add(sums[round][2 * half], sums[round][2 * half + 1],
                          fragment(round, slice, half), first, second);
      }
    }
  }

  __device__ static void add_projected(float2 (&sums)[kGates], uint2 first, uint2 second) {
#pragma unroll
    for (int gate = 0; gate < kGates; gate += 2) {
      const float2 a = ptx::unpack(gate ? first.y : first.x);
      const float2 b = ptx::unpack(gate ? second.y : second.x);
      sums[gate] = {sums[gate].x + a.x, sums[gate].y + b.x};
      sums[gate + 1] = {sums[gate + 1].x + a.y, sums[gate + 1].y + b.y};
    }
  }

  // From a group's sums to its output and its next state.
  __device__ void finish(int step, int round, const float2 (&sums)[kGates]) {
    const Place place = place_in(round);
    const Cell first(sums[0].x, sums[1].x, sums[2].x, sums[3].x, memories[round].x);
    const Cell second(sums[0].y, sums[1].y, sums[2].y, sums[3].y, memories[round].y);
    hiddens[round] = {clear.x ? 0.0f : first.hidden, clear.y ? 0.0f : second.hidden};
    memories[round] = {clear.x ? 0.0f : first.memory, clear.y ? 0.0f : second.memory};
    shared.hidden[~step & 1][place.group][lane] = ptx::pack(hiddens[round].x, hiddens[round].y);
    arrays.output[place.transposed_pair(tile_at(step))] =
        ptx::transpose(ptx::pack(first.hidden, second.hidden));
  }
};

template <bool kFolded>
__global__ void __launch_bounds__(kThreads, 1) layer_solo(Arrays arrays, Shape shape) {
  Loop<kFolded>{arrays, shape}.run();
}

template <bool kFolded>
cudaError_t launch(cudaStream_t stream, const Arrays& arrays, Shape shape) {
  if constexpr (kFits) {
    constexpr int kBytes = sizeof(typename Loop<kFolded>::Shared);
    static_assert(kBytes <= 227 * 1024, "more shared memory than an H100 gives a block");
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (cudaError_t error = cudaFuncSetAttribute(layer_solo<kFolded>, limit, kBytes)) return error;
    const cudaLaunchConfig_t config{dim3(shape.tiles, shape.members), dim3(kThreads), kBytes,
                                    stream};
    return cudaLaunchKernelEx(&config, layer_solo<kFolded>, arrays, shape);
  } else {
    return cudaErrorLaunchOutOfResources;
  }
}

}  // namespace solo
