"""Times several ways of doing one job, taking turns so that the machine's drift hits all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

# Thread pools spin for a while after their work. The next contender must not pay for that.
_SETTLING_SECONDS = 0.06


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    turn_seconds: float = 0.15,
    after_turn: Callable[[], object] = lambda: None,
    settling_seconds: float = _SETTLING_SECONDS,
) -> dict[str, float]:
    """Each contender's median seconds per call: the median over rounds of each turn's median."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(settling_seconds)
            times: list[float] = []
            deadline = time.perf_counter() + turn_seconds
            while (start := time.perf_counter()) < deadline or not times:
                call()
                times.append(time.perf_counter() - start)
            turns[name].append(statistics.median(times[1:] or times))  # the first call warms up
            after_turn()
    return {name: statistics.median(medians) for name, medians in turns.items()}
