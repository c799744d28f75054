// A warp's part of a matrix: in its registers as far as they go, and the rest in shared memory.
#pragma once

#include "layout.cuh"

// A fragment is a lane's share of 16 x 16 weights. Of its 255 registers, a thread can spare
// 160, or fewer if it has more products in flight.
constexpr int kMostFragments = kExact ? 36 : 40;

// `kRows` rows for each of the warp's 8 units. It is one of `kSets` that share the registers.
template <int kRows, int kColumns, int kSets>
struct Weights {
  static constexpr int kDown = divide_up(kRows, 2);
  static constexpr int kAcross = divide_up(kColumns, 16);
  static constexpr int kCount = kDown * kAcross;
  static constexpr int kHeld = least(kCount, kMostFragments / kSets);

  // Only the lane itself reads its fragments, so no barrier is needed.
  using Storage = uint4[most((kCount - kHeld) * kThreads, 1)];

  uint4 held[kHeld];
  uint4* stored;

  // Fragments are counted downwards first. Those in registers are spread among the others, so that
  // products and loads overlap.
  __device__ static int held_before(int index) { return index * kHeld / kCount; }
  __device__ static bool is_held(int index) { return held_before(index + 1) > held_before(index); }
  __device__ uint4& in_storage(int index) {
    return stored[(index - held_before(index)) * kThreads];
  }

  // `read(row, column)` gives the weights of this thread's unit in that column and the next.
  template <class Read>
  __device__ void load(const Place& place, Storage& storage, Read read) {
    const auto pair = [&](int row, int start) {
      if (row >= kRows || start >= kColumns) return Pair{};
      const float2 both = read(row, start + 2 * (place.lane % 4));
      return ptx::pack(both.x, both.y);
    };
    const auto fragment = [&](int index) {
      const int row = index % kDown * 2, start = index / kDown * 16;
      return uint4{pair(row, start), pair(row + 1, start), pair(row, start + 8),
                   pair(row + 1, start + 8)};
    };
    stored = &storage[place.thread];
#pragma unroll 4
    for (int index = 0; index < (kHeld < kCount ? kCount : 0); ++index) {
      if (!is_held(index)) in_storage(index) = fragment(index);
    }
    for_each<kCount>([&](int index) {
      if (is_held(index)) held[held_before(index)] = fragment(index);
    });
  }

  // Adds the products with `values` to the thread's sums. Each tile's values are (columns, 8
  // sequences) in shared memory, from the square `first` on. Beyond their end, the last square
  // stands in and meets zeros.
  template <int kAbreast, int kSquares>
  __device__ void multiply(const Place& place, const Square (*values)[kSquares],
                           float2 (&sums)[kAbreast][kRows], int first = 0) {
    // A product waits for the one before in its sum, so a few rows are summed in several parts.
    constexpr int kParts = divide_up(4, kDown * kAbreast);
    float2 parts[kParts][kAbreast][2 * kDown] = {};
    Pair squares[kAbreast][4];
    for_each<kAbreast, kRows>([&](int side, int row) { parts[0][side][row] = sums[side][row]; });
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
#pragma unroll
      for (int side = 0; side < (across % 2 ? 0 : kAbreast); ++side) {
        const int wanted = first + 2 * across + place.lane / 8;
        const int square = 8 * (2 * across + 4) <= kColumns ? wanted : min(wanted, kSquares - 1);
        ptx::load_transposed(squares[side], &values[side][square][4 * (place.lane % 8)]);
      }
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        const int index = across * kDown + down;
        const uint4 weights = is_held(index) ? held[held_before(index)] : in_storage(index);
#pragma unroll
        for (int side = 0; side < kAbreast; ++side) {
          float2* part = &parts[across % kParts][side][2 * down];
          const Pair* two = &squares[side][2 * (across % 2)];
          ptx::multiply_add(part[0], part[1], weights, two[0], two[1]);
        }
      }
    }
    for_each<kAbreast, kRows>([&](int side, int row) {
      float2& sum = sums[side][row] = parts[0][side][row];
#pragma unroll
      for (int part = 1; part < kParts; ++part) sum = sum + parts[part][side][row];
    });
  }
};
