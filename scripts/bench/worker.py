"""`python -m scripts.bench.worker TOOL WORKLOAD...` times one tool, and prints a line of JSON for each workload."""

from __future__ import annotations

import importlib
import json
import statistics
import sys
import time
from typing import Any

from scripts.bench.workloads import Call, Circuit, find

_MAIN_SECONDS, _SWEEP_SECONDS, _LEAST_CALLS, _MAX_CALLS = 3.0, 1.0, 3, 200_000
_SLOW_CALL, _VERY_SLOW_CALL = 5.0, 20.0


def _timed(call: Call) -> tuple[float, list[float]]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure(tool: str, name: str) -> dict[str, Any] | None:
    workload = find(name)
    module, _, variant = tool.partition(":")
    call = importlib.import_module(f"scripts.bench.tools.{module}").prepare(workload, *filter(None, [variant]))
    if call is None:
        return None
    first, result = _timed(call)
    is_once = getattr(workload, "is_cold", False) or (first > _VERY_SLOW_CALL and isinstance(workload, Circuit))
    times = [first] if is_once else [_timed(call)[0]]
    total = times[0]
    while not is_once and times[0] < _SLOW_CALL and len(times) < _MAX_CALLS:
        if len(times) >= _LEAST_CALLS and total > (_SWEEP_SECONDS if ":" in name else _MAIN_SECONDS):
            break
        times.append(_timed(call)[0])
        total += times[-1]
    return {"workload": name, "seconds": statistics.median(times), "result": [float(number) for number in result]}


if __name__ == "__main__":
    for _name in sys.argv[2:]:
        if (_row := measure(sys.argv[1], _name)) is not None:
            print(json.dumps(_row), flush=True)
