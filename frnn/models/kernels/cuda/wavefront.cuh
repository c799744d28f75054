// Two layers at once, each with teams of its own, and a tile for each team.
//
// Forwards the upper layer follows the lower, and backwards the lower follows the upper. What
// passes between them goes through global memory, as it does between two launches, but the follower
// reads it as soon as the leader has reported it. The upper layer multiplies its own input, since
// XLA could only start on that when all of it is there.
#pragma once

#include "mailbox.cuh"

// The upper layer's second product lengthens each of its steps. At 200 units a step then takes as
// long as those of both layers did. Teams in a grid would wait for one another too long.
constexpr bool kWavefrontPays = kWidth <= 128 && kTeam != Team::kInGrid;

// How many steps each block of the leading team has stored.
struct Progress {
  // A report holds the team up for most of a step, and the follower lags by up to so many steps.
  static constexpr int kStride = 8;

  Scratch::Counts& counts;
  unsigned known = 0;  // to the follower, for all blocks

  __device__ void report(int done, int steps) {
    if (done % kStride && done < steps) return;
    ptx::sync_block();
    const int since = (done - 1) % kStride + 1;
    if (threadIdx.x == kThreads - 1) ptx::raise_count(&counts[blockIdx.x % kBlocks], since);
  }

  __device__ void await(unsigned done) {
    while (known < done) {
      known = __reduce_min_sync(~0u, ptx::read_count(&counts[threadIdx.x % kLanes % kBlocks]));
      __syncwarp();  // passes on what each lane has seen
    }
  }
};
