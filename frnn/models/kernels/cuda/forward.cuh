// The time loop. Each warp multiplies the whole hidden state by its own units' weights, advances
// those units, and posts their new hidden state to every block of the team.
//
// An exact build splits the weights and the hidden state each into two float16 *terms*: the rounded
// value and what rounding left. Three of their four products then stand in for
// one in float32.
#pragma once

#include <type_traits>

#include "cell.cuh"
#include "mailbox.cuh"
#include "wavefront.cuh"
#include "weights.cuh"

namespace forward {

using Sums = std::conditional_t<kExact, uint4, uint2>;  // a unit's four, in 32 or 16 bits each

struct Arrays {
  const Sums* projected;      // (steps, batch, width, gates): the input's share of the sums
  const uint2* clear;         // (steps, batch), int32: zero the state after this step
  const float* weights;       // (width, gates, width)
  const float* bias;          // (gates, width)
  const float* first_hidden;  // (batch, width), as are the other states
  const float* first_memory;
  Pair* output;  // (steps, batch, width), 16 bits, or 32 in an exact build
  float* last_hidden;
  float* last_memory;
  // For training only:
  Pair* entering;  // like `output`: the hidden state that each step started from
  uint2* slopes;
  // For a wavefront only, whose upper layer has no `projected`:
  const Pair* mask;   // like `output`, which the lower layer multiplies by it: the dropout
  const Pair* input;  // of the upper layer: that product
  const float* fed;   // (width, gates, width): the weights of that input
};

template <bool kTraining, int kAbreast, int kSlots, Role kRole = Role::kAlone>
struct Loop {
  using Arrays = forward::Arrays;
  static constexpr int kTiles = kAbreast * kHalves, kMostSlots = kSlots;
  // Two tiles abreast share the wait for the mailbox, which is long only in a grid.
  static constexpr bool kPaysAbreast = kTeam == Team::kInGrid && !kIsWide;
  static constexpr bool kIsLower = kRole == Role::kLower, kIsUpper = kRole == Role::kUpper;
  // A second set of weights is an upper layer's `fed`, or the second term.
  static constexpr int kSets = kIsUpper ? 2 : kTerms;

  using Mailbox = ::Mailbox<kTerms * kTiles, kTiles, kSlots, true>;
  static constexpr int kSquares =
      kIsWide ? divide_up(kGroups, 2) : kGroups;  // that a warp multiplies
  using Weights = ::Weights<kGates, kSquares * kGroup, kSets>;

  struct Inputs {
    Sums projected[2][kIsUpper ? 1 : kThreads];  // of the thread's two sequences
    uint2 clear[kThreads];
    Pair pairs[kIsUpper ? kBlocks : 1][kRole == Role::kAlone ? 1 : kThreads];  // input, or mask
  };

  struct Shared {
    typename Mailbox::Storage mail;
    typename Weights::Storage weights[kSets];
    alignas(16) Square input[2][kIsUpper ? kBlocks * kWarps : 1];  // in alternation
    typename Queue<Inputs, kAbreast>::Storage inputs;
    float2 memories[kSlots][kAbreast][kThreads];
    float2 halves[kGates][kIsWide ? kThreads : 1];  // of the sums, for the group's other warp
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
  float bias[kGates];

  __device__ void run() {
    load_weights();
    for (int turn = 0; turn < inputs.kTurns; ++turn) fetch_ahead();
    mailbox.open(scratch, schedule.tile_of(0));
    for (int slot = 0; slot < schedule.slots; ++slot) {
      for_each<kAbreast>([&](int side) {
        const int tile = schedule.tile_of(slot) + side;
        hand_on({0, slot}, side, place.read(arrays.first_hidden, tile),
                place.read(arrays.first_memory, tile));
      });
      mailbox.seal({0, slot});
    }
    for (Turn turn; turn.step < shape.steps; turn = schedule.after(turn)) {
      advance(turn);
      if (kIsLower) progress.report(turn.step + 1, shape.steps);
    }
    mailbox.close();
  }

  __device__ void load_weights() {
    const int row = schedule.member * kGates * kWidth;
    for_each<kSets>([&](int set) {
      const float* matrix = (kIsUpper && set ? arrays.fed : arrays.weights) + size_t(row) * kWidth;
      weights[set].load(place, shared.weights[set], [&](int gate, int column) {
        const int unit = place.half * kSquares * kGroup + column;
        if (unit >= kWidth) return float2{};
        const float* first = &matrix[(unit * kGates + gate) * kWidth + place.unit];
        const float2 both{first[0], first[kGates * kWidth]};
        return kExact && set ? remainder(both) : both;
      });
    });
    for_each<kGates>([&](int gate) { bias[gate] = arrays.bias[row + gate * kWidth + place.unit]; });
  }

  __device__ static float2 remainder(float2 both) {
    return both - ptx::unpack(ptx::pack(both.x, both.y));
  }

  __device__ void fetch_ahead() {
    if (ahead.step < shape.steps) {
      if (kIsUpper) progress.await(ahead.step + 1);
      for_each<kAbreast>([&](int side) {
        const int tile = schedule.tile_at(ahead.step, ahead.slot) + side, own = place.thread;
        Inputs& to = inputs[side];
        ptx::copy_async(&to.clear[own], &arrays.clear[size_t(tile) * (kTile / 2) + own % 4]);
        if constexpr (kIsLower) {
          ptx::copy_async(&to.pairs[0][own], &arrays.mask[place.transposed_pair(tile)]);
        }
        if constexpr (kIsUpper) {
          for_each<kBlocks>([&](int block) {
            const Pair* pair = &arrays.input[place.pair_of(tile, place.group_in(block))];
            ptx::copy_async(&to.pairs[block][own], pair);
          });
        } else {
          const Sums* projected = &arrays.projected[place.element(tile)];
          ptx::copy_async(&to.projected[0][own], projected);
          ptx::copy_async(&to.projected[1][own], projected + kWidth);
        }
      });
    }
    inputs.rotate();
    ahead = schedule.after(ahead);
  }

  __device__ void advance(Turn turn) {
    uint2 clear[kAbreast];
    float2 before[kAbreast], mask[kAbreast], sums[kAbreast][kGates] = {};
    const auto take_inputs = [&](int side) {
      clear[side] = inputs[side].clear[place.thread];
      before[side] = shared.memories[turn.slot][side][place.thread];
      if (kIsLower) mask[side] = ptx::unpack(ptx::transpose(inputs[side].pairs[0][place.thread]));
      add_projected(sums[side], inputs[side]);
    };
    inputs.await();
    if (!kExact) for_each<kAbreast>(take_inputs);
    if constexpr (kIsUpper) add_input(turn, sums);

    const Channel* channels = mailbox.collect(turn);
    // Collecting in a grid waits for every copy, so these need the longest start.
    constexpr bool kFetchesEarly = kTeam == Team::kInGrid && !kExact;
    if (kFetchesEarly) fetch_ahead();
    if constexpr (kIsWide) {
      multiply_in_halves(channels, sums[0]);
    } else {
      multiply(channels, sums);
    }
    // Tensor cores cut off a sum rather than round it, so an exact sum starts with its least parts.
    if (kExact) for_each<kAbreast>(take_inputs);

    // The other warps are waiting for the hidden state, so it leaves before anything is stored.
    const Turn next{turn.step + 1, turn.slot};
    Cell first[kAbreast], second[kAbreast];
    for_each<kAbreast>([&](int side) {
      const float2* sum = sums[side];
      const Cell& a = first[side] = Cell(sum[0].x, sum[1].x, sum[2].x, sum[3].x, before[side].x);
      const Cell& b = second[side] = Cell(sum[0].y, sum[1].y, sum[2].y, sum[3].y, before[side].y);
      const auto kept = [&](float x, float y) {
        return float2{clear[side].x ? 0.0f : x, clear[side].y ? 0.0f : y};
      };
      hand_on(next, side, kept(a.hidden, b.hidden), kept(a.memory, b.memory));
    });
    mailbox.seal(next);

    for_each<kAbreast>([&](int side) {
      const int tile = schedule.tile_at(turn.step, turn.slot) + side;
      const float2 hidden{first[side].hidden, second[side].hidden};
      store(arrays.output, tile, kIsLower ? hidden * mask[side] : hidden);
      if constexpr (kTraining) {
        store_slopes(tile, first[side].slopes(clear[side].x), second[side].slopes(clear[side].y));
      }
    });
    if (!kFetchesEarly) fetch_ahead();
  }

  __device__ void multiply(const Channel* channels, float2 (&sums)[kTiles][kGates]) {
    const int first = place.half * kSquares;
    if constexpr (kExact) {
      weights[0].multiply(place, channels + kTiles, sums, first);
      weights[1].multiply(place, channels, sums, first);
    }
    weights[0].multiply(place, channels, sums, first);
  }

  __device__ void multiply_in_halves(const Channel* channels, float2 (&sums)[kGates]) {
    float2 both[kTiles][kGates] = {};
    multiply(channels, both);
    for_each<kGates>([&](int gate) {
      shared.halves[gate][place.thread] = place.half ? both[0][gate] : both[1][gate];
      sums[gate] = sums[gate] + (place.half ? both[1][gate] : both[0][gate]);
    });
    __syncthreads();
    const int other = (place.thread + kThreads / 2) % kThreads;
    for_each<kGates>([&](int gate) { sums[gate] = sums[gate] + shared.halves[gate][other]; });
  }

  // An upper layer multiplies its input while the hidden state is under way.
  __device__ void add_input(Turn turn, float2 (&sums)[1][kGates]) {
    auto& input = shared.input[turn.step & 1];
    for_each<kBlocks>([&](int block) {
      const Pair pair = inputs[0].pairs[block][place.thread];
      input[block * kWarps + place.warp][place.lane] = ptx::transpose(pair);
    });
    ptx::sync_block();
    weights[1].multiply(place, &input, sums);
  }

  __device__ void add_projected(float2 (&sums)[kGates], const Inputs& fetched) const {
    const float4 a = kIsUpper ? float4{} : widen(fetched.projected[0][place.thread]);
    const float4 b = kIsUpper ? float4{} : widen(fetched.projected[1][place.thread]);
    const float2 projected[kGates] = {{a.x, b.x}, {a.y, b.y}, {a.z, b.z}, {a.w, b.w}};
    for_each<kGates>([&](int gate) {
      const float2 both = projected[gate] + float2{bias[gate], bias[gate]};
      sums[gate] = kExact ? sums[gate] + both : both;
    });
  }

  __device__ static float4 widen(const uint4& sums) {
    return reinterpret_cast<const float4&>(sums);
  }

  __device__ static float4 widen(uint2 sums) {
    const float2 low = ptx::unpack(sums.x), high = ptx::unpack(sums.y);
    return {low.x, low.y, high.x, high.y};
  }

  // Gives a state to the turn that starts from it, or to the caller after the last step.
  __device__ void hand_on(Turn next, int side, float2 hidden, float2 memory) {
    if (next.step == shape.steps) {
      place.write(arrays.last_hidden, schedule.tile_of(next.slot) + side, hidden);
      place.write(arrays.last_memory, schedule.tile_of(next.slot) + side, memory);
      return;
    }
    for_each<kTerms>([&](int term) {
      const float2 value = term ? remainder(hidden) : hidden;
      const int channel = term * kTiles + side + place.half;
      for_each<kBlocks>([&](int block) {  // its own block last
        mailbox.post(next, channel, kBlocks - 1 - block, ptx::pack(value.x, value.y));
      });
    });
    shared.memories[next.slot][side][place.thread] = memory;
    if (kTraining) store(arrays.entering, schedule.tile_at(next.step, next.slot) + side, hidden);
  }

  __device__ void store(Pair* array, int tile, float2 hidden) const {
    if (kExact) return place.write(reinterpret_cast<float*>(array), tile, hidden);
    array[place.transposed_pair(tile)] = ptx::transpose(ptx::pack(hidden.x, hidden.y));
  }

  __device__ void store_slopes(int tile, const Slopes& first, const Slopes& second) const {
    Pair a[Slopes::kPairs], b[Slopes::kPairs];
    first.pack(a);
    second.pack(b);
    for_each<Slopes::kPairs>(
        [&](int pair) { arrays.slopes[slope_index(place, tile, pair)] = {a[pair], b[pair]}; });
  }
};

template <int kAbreast, int kSlots>
using Scoring = Loop<false, kAbreast, kSlots>;
template <int kAbreast, int kSlots>
using Training = Loop<true, kAbreast, kSlots>;
using Lower = Loop<true, 1, 1, Role::kLower>;
using Upper = Loop<true, 1, 1, Role::kUpper>;

}  // namespace forward
