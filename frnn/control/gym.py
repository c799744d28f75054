"""The plant as a Gymnasium environment. Gymnasium imports this module to learn of it:

gymnasium.make("frnn.control.gym:Tokamak-v0", config="conf/control.yaml", overrides=[...])
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from frnn.control.environment import Environment, Seeds
from frnn.control.settings import load_control
from frnn.control.system import BOUND, FEATURES, features, predictor_of
from frnn.hardware.startup import start_jax
from frnn.plant import CAUSES
from frnn.primitives.errors import InputError
from frnn.primitives.job_folder import ConfigSource
from frnn.primitives.settings import Overrides

try:
    import gymnasium
except ImportError:
    raise InputError("the Gymnasium environment needs `pip install 'frnn[gym]'`") from None

Info = dict[str, Any]


class _Tokamak(gymnasium.Env):
    """Observations, actions and rewards are those that `frnn control` trains on."""

    def __init__(self, config: ConfigSource = None, overrides: Overrides = ()) -> None:
        settings = load_control(config, overrides)
        start_jax()
        predictor = predictor_of(settings.predictor) if settings.predictor else None
        environment = Environment.of(settings, predictor)
        self.observation_space = gymnasium.spaces.Box(-BOUND, BOUND, (FEATURES,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (3,))
        self._begin, self._advance = jax.jit(environment.begin), jax.jit(environment.advance)
        self._features = jax.jit(partial(features, environment.system.machine))
        self._seed, self._episode = settings.seed, None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Draws one of the training shots, so the test shots of `frnn control` stay unseen."""
        super().reset(seed=seed)
        (key,) = Seeds.TRAINING.keys(self._seed, self.np_random.integers(2**31, size=1))
        return self._show(self._begin(key))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        action = np.asarray(action, np.float32)
        if action.shape != (3,) or np.isnan(action).any():
            raise InputError(f"action: should be three numbers from -1 to 1, not {action}")
        episode, reward = self._advance(self._episode, action)
        observation, info = self._show(episode)
        return observation, float(reward), bool(episode.over), False, info

    def _show(self, episode: Any) -> tuple[np.ndarray, Info]:
        self._episode = episode
        signals = {name: np.array(value) for name, value in episode.signals.items()}
        time, cause = float(episode.observation.cue.time), CAUSES[episode.plasma.cause]
        info = {"time": time, "cause": cause, "signals": signals}
        return np.array(self._features(episode.observation)), info


gymnasium.register("Tokamak-v0", entry_point=f"{__name__}:_Tokamak")
