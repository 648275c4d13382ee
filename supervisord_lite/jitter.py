"""The jitter that restarts, job retries and alert deliveries share."""


def jittered(delay: float, chance: float) -> float:
    """Between half and all of `delay`, for a `chance` between 0 and 1."""
    return delay * (1 + chance) / 2


def backoff(step: int, chance: float, *, initial: float, factor: float, cap: float) -> float:
    """The wait before retry number `step`, counted from 0."""
    try:
        grown = initial * factor**step
    except OverflowError:
        grown = cap
    return jittered(min(grown, cap), chance)
