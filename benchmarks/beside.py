"""Single calls beside a kernel that holds an SM on another stream, as a collective does."""

import random
import statistics

import torch

from benchmarks import baselines, harness
from benchmarks.baselines import OURS, Call
from benchmarks.shapes import Shape
from benchmarks.table import against_target, print_table

SHAPE = Shape("beside", 1, 12, 16_384, 16_384)
# How long the other kernel lasts, in multiples of SDPA's time alone.
DURATIONS = {"not at all": 0.0, "half the call": 0.5, "the whole call": 1.5}
TARGET = 1.10  # the least speed-up
_CALLS_PER_ROUND = 10
_HEAD_START_MS = 0.3  # in which the host enqueues everything, and the other kernel starts


def elapsed_ms(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


class Sleeper:
    """Runs `torch.cuda._sleep`, which spins in one thread for a number of cycles."""

    def __init__(self) -> None:
        cycles = 10**7
        torch.cuda._sleep(cycles)
        self.cycles_per_ms = cycles / elapsed_ms(lambda: torch.cuda._sleep(cycles))
        self.other_stream = torch.cuda.Stream()

    def time_beside(self, call: Call, held_ms: float) -> float:
        if held_ms > 0:
            with torch.cuda.stream(self.other_stream):
                torch.cuda._sleep(int((_HEAD_START_MS + held_ms) * self.cycles_per_ms))
        torch.cuda._sleep(int(_HEAD_START_MS * self.cycles_per_ms))
        return elapsed_ms(call)


def main() -> None:
    options = harness.make_parser(__doc__).parse_args()
    with harness.running("beside", options) as benchmark:
        inputs = SHAPE.inputs()
        calls = {OURS: harness.checked(inputs), "SDPA": baselines.sdpa(inputs)}
        sleeper = Sleeper()
        sdpa_ms = min(sleeper.time_beside(calls["SDPA"], 0) for _ in range(3))

        readings = {duration: {name: [] for name in calls} for duration in DURATIONS}
        trials = [(duration, name) for duration in DURATIONS for name in calls]
        trials *= options.rounds * _CALLS_PER_ROUND
        random.Random(0).shuffle(trials)
        for duration, name in trials:
            held_ms = DURATIONS[duration] * sdpa_ms
            readings[duration][name].append(sleeper.time_beside(calls[name], held_ms))

        results = benchmark.results["ms"] = {
            duration: {name: statistics.median(each) for name, each in by_name.items()}
            for duration, by_name in readings.items()
        }
        rows = []
        for duration, times in results.items():
            speed_up = times["SDPA"] / times[OURS]
            rows.append(
                {
                    f"An SM is held, at {list(SHAPE.sizes)}": duration,
                    **{f"{name}, ms": f"{ms:.3f}" for name, ms in times.items()},
                    "speed-up": f"{speed_up:.3f}x",
                    "target": against_target(speed_up, TARGET),
                }
            )
        print_table(rows)


if __name__ == "__main__":
    main()
