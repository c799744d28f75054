// The time loop in reverse; a turn's `step` counts from the end. An array named as in
// forward.cuh holds the loss's gradient with respect to that one.
//
// The gates are four times as many as the units, so rather than sending them around, each block
// multiplies its own gates by their weights. That gives its share of the gradient of every unit's
// hidden state. The shares are posted to the units' owners, who add them up.
#pragma once

#include "cell.cuh"

namespace backward {

struct Arrays {
  const Pair* output;        // (steps, batch, width), 16 bits
  const float* last_hidden;  // (batch, width), as are the other states
  const float* last_memory;
  const float* weights;  // (width, gates, width); not a gradient, nor are the slopes
  const uint2* slopes;
  uint2* sums;  // (steps, batch, width, gates), 16 bits
  float* bias;  // (tiles, gates, width), still to be summed over the tiles
  float* first_hidden;
  float* first_memory;
};

enum Field { kOutput = Slopes::kPairs, kFields };

struct Shared {
  Mailbox mailboxes[kMostTiles];
  Square gates[2][kWarps * kGates];  // in alternation, so that one barrier a turn is enough
  float2 memories[kMostTiles][kThreads];
  Queue<kFields>::Storage inputs;
};

// A warp has a row for the units of the warp that has its place in each block.
using BlockWeights = Weights<kBlocks, kWarps * kGates * kGroup>;

struct Loop : Worker<Arrays, Shared, kFields> {
  float bias[kGates] = {};

  __device__ void run() {
    for (int turn = 0; turn < kTurnsAhead; ++turn) fetch_ahead();
    const BlockWeights weights(place, [&](int block, int column) {
      const int group = place.block * kWarps + column / (kGates * kGroup);
      if (group >= kGroups) return float2{};
      const int gate = column / kGroup % kGates, unit = group * kGroup + column % kGroup;
      const int index = (place.unit_in(block) * kGates + gate) * kWidth + unit;
      return *reinterpret_cast<const float2*>(&arrays.weights[index]);
    });
    for (int slot = 0; slot < schedule.slots; ++slot) {
      shared.memories[slot][threadIdx.x] = place.read(arrays.last_memory, schedule.first + slot);
    }

    open_mailboxes(shared.mailboxes);
    for (Turn turn; turn.step < shape.steps; turn = schedule.after(turn)) {
      retreat(turn, weights);
      fetch_ahead();
    }
    for (int slot = 0; slot < schedule.slots; ++slot) {
      place.write(arrays.first_hidden, schedule.first + slot, add_shares(shape.steps - 1, slot));
      place.write(arrays.first_memory, schedule.first + slot, shared.memories[slot][threadIdx.x]);
    }
    store_bias();
    ptx::sync_cluster();  // no block may leave while another could still address it
  }

  // The tile's index in an array whose steps and batch are taken as one axis.
  __device__ int tile_of(Turn turn) const {
    return (shape.steps - 1 - turn.step) * shape.tiles + schedule.first + turn.slot;
  }

  __device__ void fetch_ahead() {
    if (ahead.step < shape.steps) {
      const int tile = tile_of(ahead);
#pragma unroll
      for (int pair = 0; pair < Slopes::kPairs; ++pair) {
        ptx::copy_async(&inputs[pair], &arrays.slopes[slope_index(place, tile, pair)]);
      }
      ptx::copy_async(&inputs[kOutput].x, &arrays.output[place.transposed_pair(tile)]);
    }
    inputs.rotate();
    ahead = schedule.after(ahead);
  }

  __device__ void retreat(Turn turn, const BlockWeights& weights) {
    inputs.await();
    const uint2 a = inputs[0], b = inputs[1], c = inputs[2];
    const Slopes first_slopes = Slopes::unpack(a.x, b.x, c.x);
    const Slopes second_slopes = Slopes::unpack(a.y, b.y, c.y);
    const float2 output = ptx::unpack(ptx::transpose(inputs[kOutput].x));
    const float2 memory = shared.memories[turn.slot][threadIdx.x];

    const float2 hidden = turn.step == 0
                              ? place.read(arrays.last_hidden, schedule.first + turn.slot)
                              : add_shares(turn.step - 1, turn.slot);
    const CellGradient first(first_slopes, output.x, hidden.x, memory.x);
    const CellGradient second(second_slopes, output.y, hidden.y, memory.y);
    post_shares(turn, weights, first, second);

    shared.memories[turn.slot][threadIdx.x] = {first.before, second.before};
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) bias[gate] += first.gates[gate] + second.gates[gate];
    arrays.sums[place.element(tile_of(turn))] = first.packed();
    arrays.sums[place.element(tile_of(turn)) + kWidth] = second.packed();
  }

  __device__ void post_shares(Turn turn, const BlockWeights& weights, const CellGradient& first,
                              const CellGradient& second) {
    Square* gates = shared.gates[inputs.head % 2];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      gates[place.warp * kGates + gate][place.lane] =
          ptx::pack(first.gates[gate], second.gates[gate]);
    }
    __syncthreads();
    float2 shares[kBlocks] = {};
    weights.multiply(place, gates, shares);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Pair share = ptx::pack(shares[block].x, shares[block].y);
      shared.mailboxes[turn.slot].post(turn.step, place, block, share);
    }
  }

  __device__ float2 add_shares(int step, int slot) {
    const Square* shares = shared.mailboxes[slot].collect(step);
    float2 total = ptx::unpack(shares[place.warp][place.lane]);
#pragma unroll
    for (int block = 1; block < kBlocks; ++block) {
      const float2 share = ptx::unpack(shares[block * kWarps + place.warp][place.lane]);
      total = {total.x + share.x, total.y + share.y};
    }
    return total;
  }

  // The cluster's whole sum goes to its first tile. Without atomics, every run gives the same bits.
  __device__ void store_bias() const {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      float total = bias[gate];  // four neighbouring lanes share a unit
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
      if (place.sequence != 0) continue;
      for (int slot = 0; slot < schedule.slots; ++slot) {
        const size_t row = size_t(schedule.first + slot) * kGates + gate;
        arrays.bias[row * kWidth + place.unit] = slot == 0 ? total : 0.0f;
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    layer_backward(Arrays arrays, Shape shape) {
  Loop{{arrays, shape}}.run();
}

}  // namespace backward
