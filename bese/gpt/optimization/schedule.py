"""The learning rate and Muon's momentum follow the share of the run that is done.

`step_seconds` is the mean time of the steps so far, or 0 before it is known.
"""

from bese.gpt.settings.config import Config


def time_budget(config: Config) -> float:
    """Return the seconds that the training steps may take, or 0 if there is no cap."""
    return config.max_wallclock_seconds - config.reserved_seconds()


def share_done(config: Config, step: int, step_seconds: float) -> float:
    """Return how much of the run is over, by the step count or by the clock, whichever is further along."""
    by_clock = step * step_seconds / time_budget(config) if config.max_wallclock_seconds else 0.0
    return max(step / max(1, config.iterations), by_clock)


def rate_scale(config: Config, step: int, step_seconds: float) -> float:
    """Return the factor on every learning rate. It is 1 until the warmdown, and then falls in a line."""
    if config.warmdown_frac:
        scale = (1 - share_done(config, step, step_seconds)) / config.warmdown_frac
    else:
        steps_left: float = config.iterations - step
        if config.max_wallclock_seconds and step_seconds:
            steps_left = min(steps_left, time_budget(config) / step_seconds - step)
        scale = steps_left / config.warmdown_iters if config.warmdown_iters else 1.0
    return min(1.0, max(config.min_lr_scale, scale))


def momentum_at(config: Config, step: int) -> float:
    warm = min(1.0, step / config.muon_momentum_warmup_steps) if config.muon_momentum_warmup_steps else 1.0
    return (1 - warm) * config.muon_momentum_warmup_start + warm * config.muon_momentum
