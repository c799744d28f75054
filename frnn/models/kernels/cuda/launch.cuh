// Starts a kernel on as many clusters as the device can hold at once.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "layout.cuh"

// Asks each device once. Under pmap, one thread for each device calls this at the same time.
template <auto kKernel>
cudaError_t count_resident_clusters(const cudaLaunchConfig_t& config, int& clusters) {
  static std::mutex mutex;
  static std::map<int, int> by_device;
  int device;
  if (cudaError_t error = cudaGetDevice(&device)) return error;
  const std::lock_guard<std::mutex> lock(mutex);
  int& known = by_device[device];
  if (known == 0) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (cudaError_t error = cudaFuncSetAttribute(kKernel, limit, config.dynamicSmemBytes))
      return error;
    if (cudaError_t error = cudaOccupancyMaxActiveClusters(&known, kKernel, &config)) return error;
  }
  clusters = known;
  return known > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
}

template <auto kKernel, class Shared, class Arrays>
cudaError_t launch(cudaStream_t stream, const Arrays& arrays, Shape shape) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {kBlocks, 1, 1};
  cudaLaunchConfig_t config{dim3(kBlocks), dim3(kThreads), sizeof(Shared), stream, &cluster, 1};
  int resident;
  if (cudaError_t error = count_resident_clusters<kKernel>(config, resident)) return error;

  // Clusters never wait for one another, so a batch too large for one wave simply takes several.
  const int waves = divide_up(shape.tiles, resident * kMostTiles);
  const int tiles_each = divide_up(shape.tiles, resident * waves);
  config.gridDim.x = divide_up(shape.tiles, tiles_each) * kBlocks;
  return cudaLaunchKernelEx(&config, kKernel, arrays, shape);
}
