"""The same training step in PyTorch, whose LSTM is cuDNN's on a GPU. Importing this needs PyTorch.

cuDNN cannot reset a row within a chunk, so this peer is spared the resets. It also keeps its patch
on the device, where the product sends and gathers a new one every step.
"""

from collections.abc import Callable

import torch

from frnn.bench.workload import FEATURES, Workload, milliseconds


def time_pytorch(work: Workload, on_gpu: bool) -> dict[str, float]:
    """Milliseconds by peer; nothing if the product is on a GPU that PyTorch cannot use."""
    if not on_gpu:
        return {"pytorch_fp32": milliseconds(_make_step(work, "cpu"), lambda: None)}
    if not torch.cuda.is_available():
        return {}
    step = _make_step(work, "cuda")
    torch.cuda.synchronize()
    # A graph can be captured only after a warm-up away from the default stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        eager = milliseconds(step, torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return {
        "pytorch_cudnn_fp16_graph": milliseconds(graph.replay, torch.cuda.synchronize),
        "pytorch_cudnn_fp16": eager,
    }


def _make_step(work: Workload, device: str) -> Callable[[], None]:
    model, half = work.model, device == "cuda"
    between = model.dropout if model.layers > 1 else 0.0
    lstm = torch.nn.LSTM(FEATURES, model.width, model.layers, dropout=between, device=device)
    readout = torch.nn.Linear(model.width, 1, device=device)
    weights = [*lstm.parameters(), *readout.parameters()]
    optimiser = torch.optim.Adam(weights, work.optimiser.learning_rate, fused=True, capturable=half)
    scaler = torch.amp.GradScaler(device, enabled=half)
    x, sign, weight = (torch.as_tensor(array, device=device) for array in work.patch())
    state = torch.zeros(2, model.layers, x.shape[1], model.width, device=device)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16, enabled=half, cache_enabled=False):
            hidden, carried = lstm(x, tuple(state))
            output = readout(torch.nn.functional.dropout(hidden, model.dropout))[..., 0]
        loss = (weight * torch.nn.functional.softplus(-sign * output.float())).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(weights, work.optimiser.clip)
        scaler.step(optimiser)
        scaler.update()
        state.copy_(torch.stack(carried).detach())

    return step
