// The arithmetic of one unit in one sequence for one step, and its derivative.
//
// A cell turns four sums and its memory into a new memory and a hidden state. FRNN_CELL names the
// one to build, Lstm or Gru; nothing outside this file depends on which. ../cells.py has the same.
#pragma once

#include "layout.cuh"

// What the backward pass needs of a step: its six partial derivatives, as three float16 pairs.
// Keeping these rather than the gates leaves the backward pass only a few multiplications.
struct Slopes {
  static constexpr int kPairs = 3;
  // `memory_by_memory` is never negative, so its sign bit is free to hold `cleared`.
  static constexpr Pair kClearedBit = 1u << 31;

  float by_sum[kGates];  // of the memory, or for an output gate of the hidden state
  float hidden_by_memory, memory_by_memory;
  bool cleared;  // the state, after this step

  __device__ void pack(Pair (&pairs)[kPairs]) const {
    pairs[0] = ptx::pack_f16(by_sum[0], by_sum[1]);
    pairs[1] = ptx::pack_f16(by_sum[2], by_sum[3]);
    pairs[2] = ptx::pack_f16(hidden_by_memory, memory_by_memory) & ~kClearedBit;
    if (cleared) pairs[2] |= kClearedBit;
  }

  __device__ static Slopes unpack(Pair first, Pair second, Pair third) {
    const float2 a = ptx::unpack_f16(first), b = ptx::unpack_f16(second);
    const float2 c = ptx::unpack_f16(third & ~kClearedBit);
    return {{a.x, a.y, b.x, b.y}, c.x, c.y, (third & kClearedBit) != 0};
  }
};

// The index among a layer's stored slopes of a thread's `pair`, for both its sequences. Only these
// kernels read them, so they lie in the order that suits a warp.
__device__ inline size_t slope_index(const Place& place, int tile, int pair) {
  constexpr int kPerGroup = Slopes::kPairs * kLanes;
  return size_t(tile) * (kGroups * kPerGroup) + (place.group * kPerGroup + place.lane) +
         pair * kLanes;
}

constexpr float kLog2E = 1.44269504f;

__device__ inline float sigmoid(float x) {
  return kExact ? ptx::logistic(-kLog2E * x) : 0.5f * ptx::rough_tanh(0.5f * x) + 0.5f;
}

__device__ inline float squash(float x) {
  return kExact ? 1 - 2 * ptx::logistic(2 * kLog2E * x) : ptx::rough_tanh(x);
}

struct Lstm {
  static constexpr bool kEndsInOutputGate = true;

  float input, forget, candidate, output;
  float before, memory, squashed, hidden;

  Lstm() = default;
  __device__ Lstm(float to_input, float to_forget, float to_candidate, float to_output,
                  float before)
      : input(sigmoid(to_input)),
        forget(sigmoid(to_forget)),
        candidate(squash(to_candidate)),
        output(sigmoid(to_output)),
        before(before),
        memory(forget * before + input * candidate),
        squashed(squash(memory)),
        hidden(output * squashed) {}

  __device__ Slopes slopes(bool cleared) const {
    return {{candidate * input * (1 - input), before * forget * (1 - forget),
             input * (1 - candidate * candidate), hidden * (1 - output)},
            output * (1 - squashed * squashed),
            forget,
            cleared};
  }
};

// Three gates, but four sums: the candidate's comes in two parts, from the layer's input and from
// the hidden state, since only the second is gated. The memory is the hidden state, unrounded.
struct Gru {
  static constexpr bool kEndsInOutputGate = false;

  float admit, keep, recalled, candidate;
  float before, memory, hidden;

  Gru() = default;
  __device__ Gru(float to_admit, float to_keep, float fed, float recalled, float before)
      : admit(sigmoid(to_admit)),
        keep(sigmoid(to_keep)),
        recalled(recalled),
        candidate(squash(fed + admit * recalled)),
        before(before),
        memory(candidate + keep * (before - candidate)),
        hidden(memory) {}

  __device__ Slopes slopes(bool cleared) const {
    const float by_fed = (1 - keep) * (1 - candidate * candidate);
    return {{by_fed * recalled * admit * (1 - admit), (before - candidate) * keep * (1 - keep),
             by_fed, by_fed * admit},
            1,
            keep,
            cleared};
  }
};

using Cell = FRNN_CELL;

// The loss's gradient with respect to a step's sums, and to the memory before it.
struct CellGradient {
  float gates[kGates];
  float before;

  CellGradient() = default;

  // From the gradient of the step's output, and those of the state that it handed on. A cleared
  // state is left out by choice rather than by a zero factor, which would let a NaN through.
  __device__ CellGradient(const Slopes& slopes, float output, float next_hidden,
                          float next_memory) {
    const float hidden = output + (slopes.cleared ? 0.0f : next_hidden);
    const float memory = hidden * slopes.hidden_by_memory + (slopes.cleared ? 0.0f : next_memory);
    gates[0] = memory * slopes.by_sum[0];
    gates[1] = memory * slopes.by_sum[1];
    gates[2] = memory * slopes.by_sum[2];
    gates[3] = (Cell::kEndsInOutputGate ? hidden : memory) * slopes.by_sum[3];
    before = memory * slopes.memory_by_memory;
  }

  __device__ uint2 packed() const {
    return {ptx::pack(gates[0], gates[1]), ptx::pack(gates[2], gates[3])};
  }
};
