"""Every loop against the textbook cells in float32. The same tests serve the CPU and the GPU."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frnn.models.kernels.backend import (
    RnnBackend,
    choose_backend,
    run_layer,
    run_layers,
    scoring_backend,
)
from frnn.models.kernels.build import CARDS
from frnn.models.kernels.cells import CELLS, LayerState, LayerWeights
from frnn.models.network import drop
from frnn.models.settings import ModelSettings


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def both_cells(*names):
    return [f"{cell}-{name}" for cell in CELLS for name in names]


every_loop = pytest.mark.parametrize(
    "name",
    [
        "lstm-cpu-float16",
        "lstm-gpu-float32",
        pytest.param("gru-gpu-float32", marks=pytest.mark.slow),
        *map(on_gpu, both_cells("fused-float16", "fused-bfloat16")),
        on_gpu("lstm-a100-float16"),
    ],
)


def make_loop(name, width):
    """`cpu` and `gpu` are the scan's two tunings, either of which runs on any device."""
    cell, kind, dtype = name.split("-")
    if kind in ("cpu", "gpu"):
        return RnnBackend("scan", jnp.dtype(dtype), platform=kind)
    device, card = jax.devices()[0], CARDS.get(kind)
    if dtype != "float32":
        return choose_backend("fused", width, jnp.dtype(dtype), device, CELLS[cell], card)
    backend = scoring_backend(ModelSettings(type=cell, width=width), device)
    assert backend.kind == "fused", backend.reason
    return backend


def is_gru(weights):
    return weights.hidden.shape[-1] == 3 * weights.hidden.shape[-2]


def one_layer(weights, state, x, reset, loop):
    return run_layer(CELLS["gru" if is_gru(weights) else "lstm"], weights, state, x, reset, loop)


def textbook(weights, state, x, reset):
    def step(state, now):
        x, reset = now
        hidden, cell = (jnp.where(reset[:, None], 0, part) for part in state)
        fed = jnp.dot(x, weights.input, precision="highest")
        recalled = jnp.dot(hidden, weights.hidden, precision="highest")
        if is_gru(weights):
            (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(fed, 3, -1), jnp.split(recalled, 3, -1)
            b_r, b_z, b_x, b_h = jnp.split(weights.bias[None], 4, -1)
            r, z = jax.nn.sigmoid(x_r + h_r + b_r), jax.nn.sigmoid(x_z + h_z + b_z)
            hidden = cell = z * cell + (1 - z) * jnp.tanh(x_n + b_x + r * (h_n + b_h))
        else:
            i, f, g, o = jnp.split(fed + recalled + weights.bias[None], 4, -1)
            cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return LayerState(hidden, cell), hidden

    return jax.lax.scan(step, state, (x, reset))


def draw(name, steps, batch, width, features=5, seed=0):
    """A layer's arguments, and gradients for its results."""
    random, gates = np.random.default_rng(seed), 3 if name.startswith("gru") else 4

    def normal(*shape, scale=1.0):
        return (scale * random.standard_normal(shape)).astype(np.float32)

    weights = LayerWeights(
        normal(features, gates * width, scale=features**-0.5),
        normal(width, gates * width, scale=width**-0.5),
        normal(4 * width, scale=0.5) + np.repeat(np.float32([0, 1, 0, 0]), width),
    )
    state = LayerState(np.tanh(normal(batch, width)), normal(batch, width))
    reset = random.random((steps, batch)) < 0.1
    gradients = LayerState(normal(batch, width), normal(batch, width)), normal(steps, batch, width)
    return (weights, state, normal(steps, batch, features), reset), gradients


def both_ways(layer, arguments, gradients):
    """Results without and with differentiation, and the gradients of weights, state and input."""
    *differentiable, reset = arguments

    def run(*differentiable):
        state, output = layer(*differentiable, reset)
        return state, output.astype(jnp.float32)

    trained, pull_back = jax.vjp(run, *differentiable)
    return {"scored": run(*differentiable), "trained": trained, "gradients": pull_back(gradients)}


@functools.cache
def compiled(loop, transform=jax.jit):
    layer = textbook if loop is None else functools.partial(one_layer, loop=loop)
    return transform(functools.partial(both_ways, layer))


def largest_error(found, expected):
    """Of any one array, as a share of its norm. NaN if there is one."""
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), *jax.device_get((found, expected))
    )
    return np.max(jax.tree.leaves(errors))


def assert_close(found, expected, tolerance):
    error = largest_error(found, expected)
    print(f"largest relative error {error:.1e}")
    assert error < tolerance


def assert_equal(found, expected):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(found)))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


# Steps, batch, width. Teams of 1 to 8 blocks, with and without spare warps; fewer steps than are
# fetched ahead; and batches that need several tiles a team, unevenly, abreast and in several waves.
FUSED_SHAPES = [
    (128, 128, 200),
    (1, 3, 200),
    (9, 1031, 200),
    (3, 4099, 197),
    (33, 5, 19),
    (17, 13, 37),
    (40, 67, 256),
    (9, 144, 300),
    (5, 1031, 208),
    # A large batch is scored by another kernel, which folds in up to 16 features, given last.
    (40, 1024, 200, 17),
    (5, 1029, 37, 16),
    (1, 1029, 19, 40),
]
# Teams that meet in global memory, as all do on an A100. The widest fill shared memory.
IN_GRID = [
    ("lstm-a100-float16", (128, 128, 200)),
    ("lstm-a100-float16", (9, 1031, 200)),
    ("lstm-a100-float16", (1, 2048, 197)),
    ("gru-a100-bfloat16", (17, 13, 37)),
    ("gru-a100-bfloat16", (5, 1029, 37, 16)),
    ("lstm-a100-float16", (12, 128, 512)),
    ("gru-a100-bfloat16", (37, 67, 300)),
    ("lstm-fused-float16", (24, 128, 1024)),
    ("lstm-fused-float16", (3, 200, 1021)),
    ("gru-a100-float16", (7, 19, 533)),
]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (8, 9, 37)) for name in both_cells("cpu-float32", "gpu-float16")),
        ("lstm-cpu-float16", (8, 9, 37)),
        ("gru-cpu-bfloat16", (8, 9, 37)),
        *(on_gpu(name, (37, 67, 300)) for name in both_cells("gpu-float16")),
        *(
            on_gpu(name, shape)
            for name in both_cells("fused-float16", "fused-bfloat16")
            for shape in FUSED_SHAPES
        ),
        *(on_gpu(*case) for case in IN_GRID),
        *(on_gpu(name, (33, 5, 1)) for name in both_cells("fused-float16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value)),
)
def test_results_and_all_gradients_match_the_textbook(name, shape):
    loop, problem = make_loop(name, shape[2]), draw(name, *shape)
    found = compiled(loop)(*problem)
    exact = "float32" in name and jax.default_backend() == "cpu"  # a GPU rounds to TF32
    assert_close(found, compiled(None)(*problem), 1e-5 if exact else 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "members", "shape"),
    [
        ("lstm-fused-float16", 8, (16, 128, 19)),
        ("gru-fused-float16", 3, (9, 200, 200)),
        ("lstm-fused-float16", 2, (5, 1029, 37)),
        ("lstm-a100-float16", 5, (9, 130, 200)),
    ],
)
def test_one_launch_gives_each_member_its_own_result(name, members, shape):
    loop = make_loop(name, shape[2])
    problems = [draw(name, *shape, seed=seed) for seed in range(members)]
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *problems)
    together = jax.jit(compiled(loop, jax.vmap))
    assert "while" not in together.lower(*stacked).as_text()
    found = jax.device_get(together(*stacked))
    for member, problem in enumerate(problems):
        own = jax.tree.map(lambda part, member=member: part[member], found)
        assert_close(own, compiled(None)(*problem), 1e-2)


def dropout(x, depth):
    return drop(x, 0.2, jax.random.key(depth))


def stack(loop, weights, states, x, reset):
    if loop:
        cell = CELLS["gru" if is_gru(weights[0]) else "lstm"]
        return run_layers(cell, weights, states, x, reset, loop, dropout)
    carried = []
    for depth, (own, state) in enumerate(zip(weights, states, strict=True)):
        state, x = textbook(own, state, x, reset)
        carried, x = [*carried, state], dropout(x, depth)
    return carried, x


def stack_of(loop):
    return functools.partial(both_ways, functools.partial(stack, loop))


def draw_stack(name, layers, steps, batch, width, seed=0):
    arguments, gradients = zip(
        *(draw(name, steps, batch, width, width if n else 5, seed + n) for n in range(layers)),
        strict=True,
    )
    (weights, states, x, reset), (lasts, output) = (
        map(list, zip(*each, strict=True)) for each in (arguments, gradients)
    )
    return (weights, states, x[0], reset[0]), (lasts, output[0])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("gru-cpu-float32", (3, 8, 9, 37)),
        on_gpu("lstm-fused-float16", (2, 128, 96, 128)),
        on_gpu("lstm-fused-float16", (2, 1, 3, 125)),
        on_gpu("gru-fused-float16", (4, 20, 35, 128)),
        on_gpu("lstm-fused-bfloat16", (3, 17, 13, 37)),
        on_gpu("gru-fused-float16", (2, 33, 5, 19)),
    ],
)
def test_a_stack_of_layers_with_dropout_matches_the_textbook(name, shape):
    loop, problem = make_loop(name, shape[-1]), draw_stack(name, *shape)
    run = jax.jit(stack_of(loop))
    assert ("record_two" in run.lower(*problem).as_text()) == ("fused" in name)
    tolerance = 2e-2 if "bfloat16" in name else 1e-2  # three layers' errors add up
    assert_close(run(*problem), jax.jit(stack_of(None))(*problem), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "shape"),
    [
        ("lstm", (2048, 24, 200)),
        ("lstm", (9, 1024, 197)),
        ("gru", (33, 1029, 19)),
        ("gru", (64, 67, 256)),
        ("lstm", (17, 144, 512)),
        ("lstm", (17, 5, 300)),
    ],
)
def test_the_exact_kernel_scores_as_float32_does(cell, shape, monkeypatch):
    monkeypatch.setenv("FRNN_LOOP", "fused")
    (arguments, _), loop = draw_stack(cell, 2, *shape), make_loop(f"{cell}-fused-float32", shape[2])
    arguments[2][0, 0] = 1e6  # beyond float16
    found, expected = (jax.jit(functools.partial(stack, own))(*arguments) for own in (loop, None))
    assert_close(found, expected, 1e-5)


@pytest.mark.gpu
def test_members_of_a_wavefront_take_several_waves_and_keep_nan_to_themselves():
    loop = make_loop("lstm-fused-float16", 128)
    problems = [draw_stack("lstm", 2, 9, 48, 128, seed) for seed in (0, 2, 4)]
    problems[1][0][2][3, 5] = np.nan
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *problems)
    found = jax.device_get(jax.jit(jax.vmap(stack_of(loop)))(*stacked))
    spoilt = np.isnan(found["trained"][1]).any(axis=(1, 3))
    assert np.argwhere(spoilt).tolist() == [[1, 5]]
    last = jax.tree.map(lambda part: part[2], found)
    assert_close(last, jax.jit(stack_of(None))(*problems[2]), 1e-2)


@pytest.mark.gpu
def test_a_card_with_little_shared_memory_scores_a_large_batch_with_clusters():
    loop, problem = make_loop("lstm-fused-float16", 200), draw("lstm", 9, 1031, 200)
    loop = replace(loop, kernels=replace(loop.kernels, solo_obstacle="as on an RTX 5090"))
    assert_close(compiled(loop)(*problem), compiled(None)(*problem), 1e-2)


@pytest.mark.gpu
def test_a_single_unit_in_bfloat16_is_about_as_exact_as_the_scan():
    # With one unit no sum averages the rounding out, and either loop can miss by over 1e-2.
    loops = make_loop("lstm-fused-bfloat16", 1), make_loop("lstm-gpu-bfloat16", 1), None
    fused, scan, exact = (compiled(loop)(*draw("lstm", 33, 5, 1)) for loop in loops)
    assert largest_error(fused, exact) < 1.5 * largest_error(scan, exact)


@pytest.mark.parametrize("name", ["lstm-gpu-float32", on_gpu("lstm-fused-float16")])
def test_each_device_gets_its_own_result_under_pmap(name):
    loop = make_loop(name, 37)
    problems = [draw(name, 8, 9, 37, seed=seed) for seed in range(jax.local_device_count())]
    found = compiled(loop, jax.pmap)(*jax.tree.map(lambda *parts: np.stack(parts), *problems))
    reference = compiled(None)
    for device, problem in enumerate(problems):
        own = jax.tree.map(lambda part, device=device: np.asarray(part)[device], found)
        assert_close(own, reference(*problem), 1e-2)


@every_loop
def test_any_chunking_gives_the_same_outputs(name):
    layer = jax.jit(functools.partial(one_layer, loop=make_loop(name, 37)))
    (weights, first, x, reset), _ = draw(name, 12, 9, 37)
    reset[5, 0] = reset[6, 1] = True  # either side of a cut
    state, outputs = first, []
    for chunk in np.split(np.arange(12), [1, 6, 7]):
        state, output = layer(weights, state, x[chunk], reset[chunk])
        outputs.append(np.float32(output))
    whole_state, whole = layer(weights, first, x, reset)
    # Not bit for bit: XLA may sum the input's product in another order for another length.
    assert_close((state, np.concatenate(outputs)), (whole_state, np.float32(whole)), 1e-3)


@every_loop
def test_nothing_crosses_a_reset_or_a_row_not_even_nan(name):
    assert_nothing_crosses(name, draw(name, 8, 9, 37))


@pytest.mark.gpu
@pytest.mark.parametrize("features", [5, 17])
def test_nothing_crosses_in_a_large_batch(features):
    assert_nothing_crosses("lstm-fused-float16", draw("lstm", 8, 1029, 37, features))


def assert_nothing_crosses(name, problem):
    run = compiled(make_loop(name, 37))
    (weights, state, x, reset), (last, output) = problem
    reset[:] = False
    reset[0, 2] = reset[4, 3] = reset[4, 5] = True
    clean = jax.device_get(run(*jax.tree.map(np.copy, problem)))

    state.hidden[2] = state.cell[2] = np.nan  # before a reset at the start
    x[1, 3] = np.nan  # before a reset in the middle
    output[6, 5] = np.nan  # a gradient, after one
    found = jax.device_get(run((weights, state, x, reset), (last, output)))

    def unaffected(result):
        _, first, inputs = result["gradients"]
        forward = [
            (state, outputs[4:], np.delete(outputs, 3, axis=1))
            for state, outputs in (result["scored"], result["trained"])
        ]
        backward = inputs[4:, 3], inputs[:4, 5], np.delete(inputs, [3, 5], axis=1)
        return forward, backward, [np.delete(part, 3, axis=0) for part in first]

    assert np.isnan(found["trained"][1][1:4, 3]).all()
    assert np.isnan(found["gradients"][2][4:7, 5]).all()
    assert_equal(unaffected(found), unaffected(clean))


@pytest.mark.parametrize("name", ["lstm-cpu-float16", *map(on_gpu, both_cells("fused-float16"))])
def test_an_overflow_in_the_backward_pass_reaches_the_weights(name):
    run = compiled(make_loop(name, 37))
    arguments, (last, output) = draw(name, 8, 9, 37)
    # Each gradient that goes in fits float16; their sum along the cell state does not.
    arguments[0].bias[37:74] = 10  # never forget
    arguments[0].bias[74:111] = arguments[0].input[:, 74:111] = arguments[1].cell[:] = 0
    if name.startswith("gru"):  # what a GRU does not forget, it does not learn either
        arguments[0].bias[37:74], arguments[0].hidden[:, 74:111] = 0, 2 * np.eye(37)
        arguments[0].bias[:37], arguments[0].bias[111:], arguments[1].hidden[:] = 10, 0, 0
    arguments[3][:] = False

    def finite(size):
        gradients = run(arguments, (last, np.full_like(output, size)))["gradients"][0]
        return all(np.isfinite(part).all() for part in gradients)

    assert finite(1.0)
    assert not finite(60000.0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*both_cells("fused-float16"), "lstm-a100-float16"])
def test_the_fused_loop_gives_the_same_bits_every_time(name):
    run, problem = compiled(make_loop(name, 200)), draw(name, 64, 1024, 200)
    problem = jax.device_put(problem)
    first = run(*problem)
    for _ in range(5):
        assert_equal(run(*problem), first)
