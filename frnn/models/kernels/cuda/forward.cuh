// The time loop. Each warp multiplies the whole hidden state by its own units' weights, advances
// those units, and posts their new hidden state to every block of the cluster.
#pragma once

#include "cell.cuh"

namespace forward {

struct Arrays {
  const uint2* projected;  // (steps, batch, width, gates), 16 bits: the input's share of the sums
  const uint2* clear;      // (steps, batch), int32: zero the state after this step
  const float* weights;    // (width, gates, width)
  const float* bias;       // (gates, width)
  const float* first_hidden;  // (batch, width), as are the other states
  const float* first_memory;
  Pair* output;  // (steps, batch, width), 16 bits
  float* last_hidden;
  float* last_memory;
  // For training only:
  Pair* entering;  // like `output`: the hidden state that each step started from
  uint2* slopes;
};

enum Field { kFirstSums, kSecondSums, kClear, kFields };

struct Shared {
  Mailbox mailboxes[kMostTiles];
  float2 memories[kMostTiles][kThreads];
  Queue<kFields>::Storage inputs;
};

template <bool kTraining>
struct Loop : Worker<Arrays, Shared, kFields> {
  __device__ void run() {
    for (int turn = 0; turn < kTurnsAhead; ++turn) fetch_ahead();
    const Weights<kGates, kWidth> weights(place, [&](int gate, int unit) {
      const float* first = &arrays.weights[(unit * kGates + gate) * kWidth + place.unit];
      return float2{first[0], first[kGates * kWidth]};
    });
    float bias[kGates];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) bias[gate] = arrays.bias[gate * kWidth + place.unit];

    open_mailboxes(shared.mailboxes);
    for (int slot = 0; slot < schedule.slots; ++slot) {
      const int tile = schedule.first + slot;
      hand_on({0, slot}, place.read(arrays.first_hidden, tile),
              place.read(arrays.first_memory, tile));
    }
    for (Turn turn; turn.step < shape.steps; turn = schedule.after(turn)) {
      advance(turn, weights, bias);
      fetch_ahead();
    }
    ptx::sync_cluster();  // no block may leave while another could still address it
  }

  // The tile's index in an array whose steps and batch are taken as one axis.
  __device__ int tile_of(Turn turn) const {
    return turn.step * shape.tiles + schedule.first + turn.slot;
  }

  __device__ void fetch_ahead() {
    if (ahead.step < shape.steps) {
      const int tile = tile_of(ahead);
      ptx::copy_async(&inputs[kFirstSums], &arrays.projected[place.element(tile)]);
      ptx::copy_async(&inputs[kSecondSums], &arrays.projected[place.element(tile) + kWidth]);
      ptx::copy_async(&inputs[kClear],
                      &arrays.clear[size_t(tile) * (kTile / 2) + place.sequence / 2]);
    }
    inputs.rotate();
    ahead = schedule.after(ahead);
  }

  __device__ void advance(Turn turn, const Weights<kGates, kWidth>& weights,
                          const float (&bias)[kGates]) {
    inputs.await();
    const uint2 clear = inputs[kClear];
    const float2 before = shared.memories[turn.slot][threadIdx.x];
    float2 sums[kGates];
    start_sums(sums, bias);

    weights.multiply(place, shared.mailboxes[turn.slot].collect(turn.step), sums);
    const Cell first(sums[0].x, sums[1].x, sums[2].x, sums[3].x, before.x);
    const Cell second(sums[0].y, sums[1].y, sums[2].y, sums[3].y, before.y);

    // The other warps are waiting for the hidden state, so it leaves before anything is stored.
    hand_on({turn.step + 1, turn.slot},
            {clear.x ? 0.0f : first.hidden, clear.y ? 0.0f : second.hidden},
            {clear.x ? 0.0f : first.memory, clear.y ? 0.0f : second.memory});
    store(arrays.output, turn, ptx::pack(first.hidden, second.hidden));
    if constexpr (kTraining) store_slopes(turn, first.slopes(clear.x), second.slopes(clear.y));
  }

  __device__ void start_sums(float2 (&sums)[kGates], const float (&bias)[kGates]) {
    const uint2 first = inputs[kFirstSums], second = inputs[kSecondSums];
#pragma unroll
    for (int gate = 0; gate < kGates; gate += 2) {
      const float2 a = ptx::unpack(gate ? first.y : first.x);
      const float2 b = ptx::unpack(gate ? second.y : second.x);
      sums[gate] = {a.x + bias[gate], b.x + bias[gate]};
      sums[gate + 1] = {a.y + bias[gate + 1], b.y + bias[gate + 1]};
    }
  }

  // Gives a state to the turn that starts from it, or to the caller after the last step.
  __device__ void hand_on(Turn next, float2 hidden, float2 memory) {
    if (next.step == shape.steps) {
      place.write(arrays.last_hidden, schedule.first + next.slot, hidden);
      place.write(arrays.last_memory, schedule.first + next.slot, memory);
      return;
    }
    const Pair rounded = ptx::pack(hidden.x, hidden.y);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      shared.mailboxes[next.slot].post(next.step, place, block, rounded);
    }
    shared.memories[next.slot][threadIdx.x] = memory;
    if constexpr (kTraining) store(arrays.entering, next, rounded);
  }

  __device__ void store(Pair* array, Turn turn, Pair hidden) const {
    array[place.transposed_pair(tile_of(turn))] = ptx::transpose(hidden);
  }

  __device__ void store_slopes(Turn turn, const Slopes& first, const Slopes& second) const {
    Pair a[Slopes::kPairs], b[Slopes::kPairs];
    first.pack(a);
    second.pack(b);
#pragma unroll
    for (int pair = 0; pair < Slopes::kPairs; ++pair) {
      arrays.slopes[slope_index(place, tile_of(turn), pair)] = {a[pair], b[pair]};
    }
  }
};

template <bool kTraining>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    layer_forward(Arrays arrays, Shape shape) {
  Loop<kTraining>{{arrays, shape}}.run();
}

}  // namespace forward
