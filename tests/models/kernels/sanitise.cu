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

struct Sizes {
  Shape shape;
  size_t tiles = size_t(shape.members) * shape.tiles;
  size_t state = tiles * kTile * kWidth * sizeof(float);
  size_t halves = shape.steps * state / 2;
  size_t bias = kGates * kWidth * sizeof(float);
  size_t matrices = shape.members * kWidth * bias;
};

forward::Arrays forward_arrays(const Sizes& size) {
  const size_t biases = size.shape.members * size.bias;
  return {filled<forward::Sums>(kTerms * kGates * size.halves),
          filled<uint2>(size.shape.steps * size.tiles * kTile * sizeof(int)),
          filled<float>(size.matrices),
          kFaulty ? unfilled<float>(biases) : filled<float>(biases),
          filled<float>(size.state),
          filled<float>(size.state),
          unfilled<Pair>(kTerms * size.halves),
          unfilled<float>(size.state),
          unfilled<float>(size.state),
          unfilled<Pair>(size.halves),
          unfilled<uint2>(2 * Slopes::kPairs * size.halves)};
}

backward::Arrays backward_arrays(const Sizes& size, const forward::Arrays& there) {
  return {there.output,
          there.last_hidden,
          there.last_memory,
          there.weights,
          there.slopes,
          unfilled<uint2>(kGates * size.halves),
          unfilled<float>(size.tiles * size.bias),
          unfilled<float>(size.state),
          unfilled<float>(size.state - (kFaulty ? sizeof(float) : 0))};
}

void read_back(const Sizes& size, const backward::Arrays& back) {
  read_back(back.output, size.halves);
  read_back(back.sums, kGates * size.halves);
  read_back(back.bias, size.tiles * size.bias);
  read_back(back.first_hidden, size.state);
  read_back(back.first_memory, size.state);
}

template <template <int, int> class Loop>
void run_layer(const Sizes& size, const typename Loop<1, 1>::Arrays& arrays) {
  void* scratch = unfilled<char>(size.tiles * Loop<1, 1>::Mailbox::kScratchBytes);
  check(launch_layer<Loop>(nullptr, arrays, size.shape, scratch));
}

#if !FRNN_EXACT
void run_training(const Sizes& size) {
  const forward::Arrays there = forward_arrays(size);
  const backward::Arrays back = backward_arrays(size, there);
  run_layer<forward::Training>(size, there);
  run_layer<backward::Alone>(size, back);
  read_back(there.entering, size.halves);
  read_back(size, back);
}

void run_wavefront(const Sizes& size) {
  using Forwards = Kernel<forward::Lower, forward::Upper>;
  using Backwards = Kernel<backward::Upper, backward::Lower>;
  if (!Forwards::kFits || !Backwards::kFits) return;
  forward::Arrays lower = forward_arrays(size), upper = forward_arrays(size);
  backward::Arrays below = backward_arrays(size, lower), above = backward_arrays(size, upper);
  lower.mask = below.mask = filled<Pair>(size.halves);
  upper.fed = above.fed = filled<float>(size.matrices);
  upper.input = lower.output;
  below.output = above.input = unfilled<Pair>(size.halves);
  void* scratch = unfilled<char>(size.tiles * sizeof(Scratch::Counts));
  check(launch(nullptr, Forwards{lower, upper}, size.shape, scratch));
  check(launch(nullptr, Backwards{above, below}, size.shape, scratch));
  read_back(size, below);
  read_back(size, above);
}

template <bool kFolded>
void run_solo(const Sizes& size) {
  using Loop = solo::Loop<kFolded>;
  if (!solo::kFits) return;
  const forward::Arrays like = forward_arrays(size);
  const solo::Arrays arrays{
      filled<uint2>(size.shape.steps * size.tiles * Loop::kInputs * sizeof(uint2)),
      like.clear,
      filled<solo::Slice>(size.shape.members * kGroups * Loop::kSlices * sizeof(solo::Slice)),
      like.bias,
      like.first_hidden,
      like.first_memory,
      like.output,
      like.last_hidden,
      like.last_memory};
  check(solo::launch<kFolded>(nullptr, arrays, size.shape));
  read_back(arrays.output, size.halves);
  read_back(arrays.last_hidden, size.state);
  read_back(arrays.last_memory, size.state);
}
#endif

void run(Shape shape) {
  const Sizes size{shape};
  const forward::Arrays arrays = forward_arrays(size);
  run_layer<forward::Scoring>(size, arrays);
  read_back(arrays.output, kTerms * size.halves);
  read_back(arrays.last_hidden, size.state);
  read_back(arrays.last_memory, size.state);
#if !FRNN_EXACT
  run_training(size);
  const Sizes few{
      {shape.members, shape.steps, least(shape.tiles, 2)}};  // their tiles share nothing
  run_wavefront(few);
  run_solo<true>(few);
  run_solo<false>(few);
#endif
  std::printf("ran %d members for %d steps of %d tiles, at width %d\n", shape.members, shape.steps,
              shape.tiles, kWidth);
}

// Arguments: members, steps and tiles, for each run.
int main(int count, char** words) {
  for (int word = 1; word + 2 < count; word += 3) {
    run({std::atoi(words[word]), std::atoi(words[word + 1]), std::atoi(words[word + 2])});
  }
}
