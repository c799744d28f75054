// The arithmetic of one unit in one sequence for one step, and its derivative.
#pragma once

#include "layout.cuh"

// What the backward pass needs of a step: its six partial derivatives, as three float16 pairs.
// Keeping these rather than the gates leaves the backward pass only a few multiplications.
struct Slopes {
  static constexpr int kPairs = 3;
  // `cell_by_cell` is never negative, so its sign bit is free to hold `cleared`.
  static constexpr Pair kClearedBit = 1u << 31;

  float cell_by_input, cell_by_forget, cell_by_candidate, hidden_by_output;
  float hidden_by_cell, cell_by_cell;
  bool cleared;  // the state, after this step

  __device__ void pack(Pair (&pairs)[kPairs]) const {
    pairs[0] = ptx::pack_f16(cell_by_input, cell_by_forget);
    pairs[1] = ptx::pack_f16(cell_by_candidate, hidden_by_output);
    pairs[2] = ptx::pack_f16(hidden_by_cell, cell_by_cell) & ~kClearedBit;
    if (cleared) pairs[2] |= kClearedBit;
  }

  __device__ static Slopes unpack(Pair first, Pair second, Pair third) {
    const float2 a = ptx::unpack_f16(first), b = ptx::unpack_f16(second);
    const float2 c = ptx::unpack_f16(third & ~kClearedBit);
    return {a.x, a.y, b.x, b.y, c.x, c.y, (third & kClearedBit) != 0};
  }
};

// The index among a layer's stored slopes of a thread's `pair`, for both its sequences. Only these
// kernels read them, so they lie in the order that suits a warp.
__device__ inline size_t slope_index(const Place& place, int tile, int pair) {
  constexpr int kPerGroup = Slopes::kPairs * kLanes;
  return size_t(tile) * (kGroups * kPerGroup) + (place.group * kPerGroup + place.lane) +
         pair * kLanes;
}

__device__ inline float sigmoid(float x) { return 0.5f * ptx::tanh(0.5f * x) + 0.5f; }

struct Cell {
  float input, forget, candidate, output;
  float before, cell, squashed, hidden;

  // From the four gates' sums and the cell state before the step.
  __device__ Cell(float to_input, float to_forget, float to_candidate, float to_output,
                  float before)
      : input(sigmoid(to_input)),
        forget(sigmoid(to_forget)),
        candidate(ptx::tanh(to_candidate)),
        output(sigmoid(to_output)),
        before(before),
        cell(forget * before + input * candidate),
        squashed(ptx::tanh(cell)),
        hidden(output * squashed) {}

  __device__ Slopes slopes(bool cleared) const {
    return {candidate * input * (1 - input),
            before * forget * (1 - forget),
            input * (1 - candidate * candidate),
            hidden * (1 - output),
            output * (1 - squashed * squashed),
            forget,
            cleared};
  }
};

// The loss's gradient with respect to a step's gate sums, and to the cell state before it.
struct CellGradient {
  float gates[kGates];
  float before;

  // From the gradient of the step's output, and those of the state that it handed on. A cleared
  // state is left out by choice rather than by a zero factor, which would let a NaN through.
  __device__ CellGradient(const Slopes& slopes, float output, float next_hidden, float next_cell) {
    const float hidden = output + (slopes.cleared ? 0.0f : next_hidden);
    const float cell = hidden * slopes.hidden_by_cell + (slopes.cleared ? 0.0f : next_cell);
    gates[0] = cell * slopes.cell_by_input;
    gates[1] = cell * slopes.cell_by_forget;
    gates[2] = cell * slopes.cell_by_candidate;
    gates[3] = hidden * slopes.hidden_by_output;
    before = cell * slopes.cell_by_cell;
  }

  __device__ uint2 packed() const {
    return {ptx::pack(gates[0], gates[1]), ptx::pack(gates[2], gates[3])};
  }
};
