// Runs the kernels alone, on buffers of their exact sizes, for compute-sanitizer to watch.
//
// A clean report means something only if the tool can see a fault here, so scripts/gpu.sh also
// builds this with PLANT_FAULTS: a buffer too short, one never filled, and a barrier removed.

#include <cstdio>
#include <cstdlib>
#include <vector>

#ifdef PLANT_FAULTS
#define __syncthreads()
constexpr bool kFaulty = true;
#else
constexpr bool kFaulty = false;
#endif

#include "backward.cuh"
#include "forward.cuh"
#include "launch.cuh"
#include "solo.cuh"

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
  std::exit(1);
}

template <class Element>
Element* unfilled(size_t bytes) {
  Element* buffer;
  check(cudaMalloc(&buffer, bytes));
  return buffer;
}

// The values do not matter: no address depends on them.
template <class Element>
Element* filled(size_t bytes) {
  Element* buffer = unfilled<Element>(bytes);
  check(cudaMemset(buffer, 0x11, bytes));
  return buffer;
}

// initcheck reports any byte that is copied here and that no kernel wrote.
void read_back(const void* buffer, size_t bytes) {
  std::vector<char> copy(bytes);
  check(cudaMemcpy(copy.data(), buffer, bytes, cudaMemcpyDeviceToHost));
}

template <bool kFolded>
void run_solo(const forward::Arrays& like, Shape shape) {
  using Loop = solo::Loop<kFolded>;
  const size_t state = shape.tiles * kTile * kWidth * sizeof(float);
  const size_t halves = shape.steps * state / 2;
  const solo::Arrays arrays{
      filled<uint2>(size_t(shape.steps) * shape.tiles * Loop::kInputs * sizeof(uint2)),
      like.clear,
      filled<solo::Slice>(kGroups * Loop::kSlices * sizeof(solo::Slice)),
      like.bias,
      like.first_hidden,
      like.first_memory,
      unfilled<Pair>(halves),
      unfilled<float>(state),
      unfilled<float>(state)};
  check(solo::launch<kFolded>(nullptr, arrays, shape));
  read_back(arrays.output, halves);
  read_back(arrays.last_hidden, state);
  read_back(arrays.last_memory, state);
}

void run(Shape shape) {
  const size_t sequences = shape.tiles * kTile, state = sequences * kWidth * sizeof(float);
  const size_t halves = shape.steps * sequences * kWidth * sizeof(Pair) / 2;
  const size_t bias = kGates * kWidth * sizeof(float);
  const forward::Arrays there{filled<uint2>(kGates * halves),
                              filled<uint2>(shape.steps * sequences * sizeof(int)),
                              filled<float>(kWidth * bias),
                              kFaulty ? unfilled<float>(bias) : filled<float>(bias),
                              filled<float>(state),
                              filled<float>(state),
                              unfilled<Pair>(halves),
                              unfilled<float>(state),
                              unfilled<float>(state),
                              unfilled<Pair>(halves),
                              unfilled<uint2>(2 * Slopes::kPairs * halves)};
  const backward::Arrays back{there.output,
                              there.last_hidden,
                              there.last_memory,
                              there.weights,
                              there.slopes,
                              unfilled<uint2>(kGates * halves),
                              unfilled<float>(shape.tiles * bias),
                              unfilled<float>(state),
                              unfilled<float>(state - (kFaulty ? sizeof(float) : 0))};
  check(launch<forward::layer_forward<true>, forward::Shared>(nullptr, there, shape));
  check(launch<backward::layer_backward, backward::Shared>(nullptr, back, shape));
  check(launch<forward::layer_forward<false>, forward::Shared>(nullptr, there, shape));
  read_back(there.output, halves);
  read_back(there.entering, halves);
  read_back(back.sums, kGates * halves);
  read_back(back.bias, shape.tiles * bias);
  read_back(back.first_hidden, state);
  read_back(back.first_memory, state);
  if (solo::kFits) {
    const Shape few{shape.steps, std::min(shape.tiles, 3)};  // its tiles share nothing
    run_solo<true>(there, few);
    run_solo<false>(there, few);
  }
  std::printf("ran %d steps of %zu sequences of width %d\n", shape.steps, sequences, kWidth);
}

// Arguments: steps and tiles, for each run.
int main(int count, char** words) {
  for (int word = 1; word + 1 < count; word += 2) {
    run({std::atoi(words[word]), std::atoi(words[word + 1])});
  }
}
