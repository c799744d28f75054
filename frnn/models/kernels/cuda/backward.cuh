// The time loop in reverse; a turn's `step` counts from the end. An array named as in
// forward.cuh holds the loss's gradient with respect to that one.
//
// The gates are four times as many as the units, so rather than sending them around, each block
// multiplies its own gates by their weights. That gives its share of the gradient of every unit's
// hidden state. The shares are posted to the units' owners, who add them up.
#pragma once

#include "cell.cuh"
#include "mailbox.cuh"
#include "wavefront.cuh"
#include "weights.cuh"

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
  // For a wavefront only, whose lower layer's `output` is the upper layer's `input`:
  const Pair* mask;  // not a gradient, nor is `fed`
  Pair* input;
  const float* fed;
};

template <int kAbreast, int kSlots, Role kRole = Role::kAlone>
struct Loop {
  using Arrays = backward::Arrays;
  static constexpr int kTiles = kAbreast * kHalves, kMostSlots = kSlots;
  // Two tiles abreast share the wait for the mailbox, and a barrier.
  static constexpr bool kPaysAbreast = kTeam != Team::kOneBlock && !kIsWide;
  static constexpr bool kIsLower = kRole == Role::kLower, kIsUpper = kRole == Role::kUpper;
  // A warp has a row for the units of the warp that has its place in each block. The sums of many
  // rows would not fit the registers, so they are cut into sets. An upper layer's second set is
  // `fed`, whose shares have a channel of their own.
  static constexpr int kAllRows = divide_up(kBlocks, kHalves);
  static constexpr int kSets = kIsUpper ? 2 : divide_up(kAllRows, 8);
  static constexpr int kRows = kIsUpper ? kAllRows : divide_up(kAllRows, kSets);

  using Mailbox = ::Mailbox<kIsUpper ? 2 : kTiles, kTiles, kSlots, false>;
  using Weights = ::Weights<kRows, kWarps * kGates * kGroup, kSets>;

  struct Inputs {
    uint2 slopes[Slopes::kPairs][kThreads];
    Pair output[kThreads];
    Pair mask[kIsLower ? kThreads : 1];
  };

  struct Shared {
    typename Mailbox::Storage mail;
    typename Weights::Storage weights[kSets];
    Square gates[2][kTiles][kWarps * kGates];  // in alternation, so one barrier a turn is enough
    typename Queue<Inputs, kAbreast>::Storage inputs;
    float2 memories[kSlots][kAbreast][kThreads];
  };

  const Arrays& arrays;
  const Shape shape;
  const Scratch scratch;
  Shared& shared = ptx::shared_memory<Shared>();
  const Schedule<kAbreast, kSlots> schedule{shape};
  const Place place{};
  Mailbox mailbox{shared.mail};
  Progress progress{scratch.counts[schedule.tile_of(0)]};
  Queue<Inputs, kAbreast> inputs{shared.inputs};
  Turn ahead{};  // the next whose inputs are to be fetched
  Weights weights[kSets];
  float bias[kGates] = {};

  __device__ void run() {
    load_weights();
    for (int turn = 0; turn < inputs.kTurns; ++turn) fetch_ahead();
    for (int slot = 0; slot < schedule.slots; ++slot) {
      for_each<kAbreast>([&](int side) {
        memory_of(slot, side) = place.read(arrays.last_memory, schedule.tile_of(slot) + side);
      });
    }
    mailbox.open(scratch, schedule.tile_of(0));
    for (Turn turn; turn.step < shape.steps; turn = schedule.after(turn)) {
      retreat(turn);
      fetch_ahead();
    }
    for (int slot = 0; slot < schedule.slots; ++slot) {
      const Channel* channels = mailbox.collect({shape.steps - 1, slot});
      for_each<kAbreast>([&](int side) {
        const int tile = schedule.tile_of(slot) + side;
        place.write(arrays.first_hidden, tile, add_shares(channels[side + place.half]));
        place.write(arrays.first_memory, tile, memory_of(slot, side));
      });
      if constexpr (kIsUpper) pass_down(shape.steps - 1, add_shares(channels[1]));
    }
    store_bias();
    mailbox.close();
  }

  __device__ int tile_at(Turn turn) const {
    return schedule.tile_at(shape.steps - 1 - turn.step, turn.slot);
  }

  __device__ float2& memory_of(int slot, int side) {
    return shared.memories[slot][side][place.thread];
  }

  // The address of the block that a row of a set is for.
  __device__ int address_of(int set, int row) const {
    return kIsUpper ? row : (place.half * kSets + set) * kRows + row;
  }

  __device__ void load_weights() {
    for_each<kSets>([&](int set) {
      const float* matrix = (kIsUpper && set ? arrays.fed : arrays.weights) +
                            size_t(schedule.member) * (kWidth * kGates * kWidth);
      weights[set].load(place, shared.weights[set], [&](int row, int column) {
        const int group = place.block * kWarps + column / (kGates * kGroup);
        if (group >= kGroups) return float2{};
        const int gate = column / kGroup % kGates, unit = group * kGroup + column % kGroup;
        const int owner = place.unit_in(place.block_at(address_of(set, row)));
        const int index = (owner * kGates + gate) * kWidth + unit;
        return *reinterpret_cast<const float2*>(&matrix[index]);
      });
    });
  }

  __device__ void fetch_ahead() {
    if (ahead.step < shape.steps) {
      if (kIsLower) progress.await(ahead.step + 1);
      for_each<kAbreast>([&](int side) {
        const int tile = tile_at(ahead) + side, own = place.thread;
        Inputs& to = inputs[side];
        for_each<Slopes::kPairs>([&](int pair) {
          ptx::copy_async(&to.slopes[pair][own], &arrays.slopes[slope_index(place, tile, pair)]);
        });
        ptx::copy_async(&to.output[own], &arrays.output[place.transposed_pair(tile)]);
        if (kIsLower) ptx::copy_async(&to.mask[own], &arrays.mask[place.transposed_pair(tile)]);
      });
    }
    inputs.rotate();
    ahead = schedule.after(ahead);
  }

  __device__ void retreat(Turn turn) {
    Slopes slopes[kAbreast][2];
    float2 output[kAbreast], hidden[kAbreast], memory[kAbreast], input{};
    inputs.await();
    for_each<kAbreast>([&](int side) {
      const Inputs& fetched = inputs[side];
      const int own = place.thread;
      const uint2 a = fetched.slopes[0][own], b = fetched.slopes[1][own],
                  c = fetched.slopes[2][own];
      slopes[side][0] = Slopes::unpack(a.x, b.x, c.x);
      slopes[side][1] = Slopes::unpack(a.y, b.y, c.y);
      output[side] = ptx::unpack(ptx::transpose(fetched.output[own]));
      if (kIsLower) output[side] = output[side] * ptx::unpack(ptx::transpose(fetched.mask[own]));
      memory[side] = memory_of(turn.slot, side);
    });

    if (turn.step > 0) {
      const Channel* channels = mailbox.collect({turn.step - 1, turn.slot});
      for_each<kAbreast>([&](int side) { hidden[side] = add_shares(channels[side + place.half]); });
      if constexpr (kIsUpper) input = add_shares(channels[1]);
    } else {
      for_each<kAbreast>([&](int side) {
        hidden[side] = place.read(arrays.last_hidden, schedule.tile_of(turn.slot) + side);
      });
    }

    auto& gates = shared.gates[inputs.head % 2];
    uint2 sums[kAbreast][2];
    for_each<kAbreast>([&](int side) {
      const CellGradient a(slopes[side][0], output[side].x, hidden[side].x, memory[side].x);
      const CellGradient b(slopes[side][1], output[side].y, hidden[side].y, memory[side].y);
      for_each<kGates>([&](int gate) {
        gates[side + place.half][place.warp * kGates + gate][place.lane] =
            ptx::pack(a.gates[gate], b.gates[gate]);
        bias[gate] += a.gates[gate] + b.gates[gate];
      });
      memory_of(turn.slot, side) = {a.before, b.before};
      sums[side][0] = a.packed(), sums[side][1] = b.packed();
    });
    __syncthreads();
    post_shares(turn, gates);

    for_each<kAbreast, 2>([&](int side, int row) {
      arrays.sums[place.element(tile_at(turn) + side) + row * kWidth] = sums[side][row];
    });
    if (kIsUpper && turn.step > 0) pass_down(turn.step - 1, input);
  }

  __device__ void post_shares(Turn turn, const Square (*gates)[kWarps * kGates]) {
    for_each<kSets>([&](int set) {
      float2 shares[kTiles][kRows] = {};
      weights[set].multiply(place, gates, shares);
      for_each<kTiles, kRows>([&](int side, int row) {
        if (address_of(set, row) >= kBlocks) return;
        const Pair share = ptx::pack(shares[side][row].x, shares[side][row].y);
        mailbox.post(turn, kIsUpper ? set : side, address_of(set, row), share);
      });
    });
    mailbox.seal(turn);
  }

  // Gives the lower layer the gradient of a step's input.
  __device__ void pass_down(int step, float2 input) {
    const size_t index = place.transposed_pair(tile_at({step, 0}));
    arrays.input[index] = ptx::transpose(ptx::pack(input.x, input.y));
    progress.report(step + 1, shape.steps);
  }

  __device__ float2 add_shares(const Channel& shares) const {
    float2 total = ptx::unpack(shares[place.warp][place.lane]);
#pragma unroll
    for (int block = 1; block < kBlocks; ++block) {
      total = total + ptx::unpack(shares[block * kWarps + place.warp][place.lane]);
    }
    return total;
  }

  // The thread's whole sum goes to its first tile. Without atomics, every run gives the same bits.
  __device__ void store_bias() const {
    for_each<kGates>([&](int gate) {
      float total = bias[gate];  // four neighbouring lanes share a unit
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
      if (place.sequence != 0) return;
      for (int tile = 0; tile < schedule.slots * kTiles; tile += kHalves) {
        const size_t row = size_t(schedule.tile_of(0) + tile) * kGates + gate;
        arrays.bias[row * kWidth + place.unit] = tile == 0 ? total : 0.0f;
      }
    });
  }
};

template <int kAbreast, int kSlots>
using Alone = Loop<kAbreast, kSlots>;
using Lower = Loop<1, 1, Role::kLower>;
using Upper = Loop<1, 1, Role::kUpper>;

}  // namespace backward
