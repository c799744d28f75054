"""The benchmarks' training step and scoring in PyTorch, whose layers are cuDNN's on a GPU.

PyTorch has less work to do than frnn. It does not reset a batch row within a patch, because cuDNN
cannot, and it keeps one patch on the device where frnn gathers a new one for every update.
"""

import gc
import logging
from collections.abc import Callable

import numpy as np
import torch

from frnn.models.settings import ModelSettings
from frnn.tools.bench.workload import FEATURES, POINTS, PROFILES, Workload, milliseconds

log = logging.getLogger(__name__)


def time_steps(work: Workload, on_gpu: bool) -> dict[str, float]:
    """Return milliseconds per update by variant, or nothing if PyTorch cannot use the GPU."""
    if not on_gpu:
        return {"pytorch_fp32": milliseconds(_make_step(work, "cpu"))}
    if not torch.cuda.is_available():
        log.info("PyTorch cannot use the GPU, so its timings are left out")
        return {}
    torch.cuda.empty_cache()  # frees an earlier workload's memory
    step = _make_step(work, "cuda")
    torch.cuda.synchronize()
    # A graph can be captured only after a warm-up away from the default stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        eager = milliseconds(step, torch.cuda.synchronize)
    graph = _captured(step)
    return {
        "pytorch_cudnn_fp16_graph": milliseconds(graph.replay, torch.cuda.synchronize),
        "pytorch_cudnn_fp16": eager,
    }


def _captured(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Freeing memory would spoil the capture, whether in JAX's threads or by a collection here."""
    graph = torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph


def _make_step(work: Workload, device: str) -> Callable[[], None]:
    model, half = work.model, device == "cuda"
    between = model.dropout if model.layers > 1 else 0.0
    kind, state_tensors = (torch.nn.LSTM, 2) if model.type == "lstm" else (torch.nn.GRU, 1)
    encoder = _encoder(work).to(device)
    network = kind(work.features, model.width, model.layers, dropout=between, device=device)
    readout = torch.nn.Linear(model.width, 1, device=device)
    weights = [*encoder.parameters(), *network.parameters(), *readout.parameters()]
    optimiser = torch.optim.Adam(weights, work.optimiser.learning_rate, fused=True, capturable=half)
    scaler = torch.amp.GradScaler(device, enabled=half)
    x, sign, weight = (torch.as_tensor(array, device=device) for array in work.patch())
    state = torch.zeros(state_tensors, model.layers, x.shape[1], model.width, device=device)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16, enabled=half, cache_enabled=False):
            inputs = x
            if work.has_profiles:
                encoded = encoder(x[..., FEATURES:].reshape(-1, PROFILES, POINTS))
                inputs = torch.cat([x[..., :FEATURES], encoded.unflatten(0, x.shape[:2])], -1)
            hidden, carried = network(inputs, tuple(state) if state_tensors > 1 else state[0])
            output = readout(torch.nn.functional.dropout(hidden, model.dropout))[..., 0]
        loss = (weight * torch.nn.functional.softplus(-sign * output.float())).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(weights, work.optimiser.clip)
        scaler.step(optimiser)
        scaler.update()
        state.copy_((torch.stack(carried) if state_tensors > 1 else carried).detach())

    return step


def _encoder(work: Workload) -> torch.nn.Sequential:
    nn, width = torch.nn, work.model.encoder.width
    stack = nn.Sequential()
    if work.has_profiles:
        for _, depth, filters in work.blocks():
            stack.extend([nn.Conv1d(depth, filters, 3), nn.ReLU()])
            stack.extend([nn.Conv1d(filters, filters, 1), nn.ReLU(), nn.MaxPool1d(2)])
        stack.extend([nn.Flatten(), nn.Linear(work.pooled, 4 * width), nn.ReLU()])
        stack.extend([nn.Linear(4 * width, width), nn.ReLU()])
    return stack


def scorers(
    model: ModelSettings, values: np.ndarray, length: int, on_gpu: bool
) -> dict[str, Callable[[], object]]:
    """Return, by variant, a function that scores `values` (shots, time steps, features)."""
    if on_gpu and not torch.cuda.is_available():
        return {}
    placement = {"device": "cuda", "dtype": torch.half} if on_gpu else {}
    network = torch.nn.LSTM(values.shape[-1], model.width, model.layers, **placement).eval()
    readout = torch.nn.Linear(model.width, 1, **placement)
    x = torch.as_tensor(values).to(**placement).transpose(0, 1).contiguous()
    scores = torch.empty(x.shape[:2], device=x.device)
    on_host = torch.empty(scores.shape, pin_memory=on_gpu)

    @torch.no_grad()
    def score() -> None:
        state = None
        for start in range(0, len(x), length):
            hidden, state = network(x[start : start + length], state)
            scores[start : start + length] = torch.sigmoid(readout(hidden)[..., 0].float())

    if not on_gpu:
        return {"pytorch_fp32": score}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # a graph needs a warm-up on another stream
        score()
    torch.cuda.synchronize()
    graph = _captured(score)
    return {
        "pytorch_cudnn_fp16_graph": lambda: (graph.replay(), on_host.copy_(scores)),
        "pytorch_cudnn_fp16": lambda: (score(), on_host.copy_(scores)),
    }
