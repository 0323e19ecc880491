"""Ctrl-C ends a call, and never changes a result. The signals are real, and go to this process."""

import concurrent.futures
import contextlib
import gc
import os
import signal
import threading

import pytest
import torch

import bridge
from bridge.runtime import mailbox, polling
from dialects import quantum as qu

pytestmark = pytest.mark.filterwarnings("ignore::bridge.CallbackWarning")
seen = []


@torch.library.custom_op("interrupts::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    seen.append(x.item())
    return x + 1


note.register_fake(torch.empty_like)


@contextlib.contextmanager
def signalled(handler=signal.default_int_handler, number=signal.SIGINT, delay=0.05):
    usual, timer = signal.signal(number, handler), threading.Timer(delay, os.kill, (os.getpid(), number))
    # JAX has a callback in the collector, and Python drops an exception that a handler raises in one.
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    try:
        timer.start()
        yield
    finally:
        gc.callbacks[:] = callbacks
        timer.join()
        signal.signal(number, usual)


def endless_if_positive(x, count):
    count.add_(1)
    return bridge.while_loop(lambda y: y > 0, lambda y: y * 2, x)


def nested(x, count):
    count.add_(1)
    return bridge.for_loop(3, lambda i, y: bridge.cond(y > 0, lambda: sines(y, 2**60), lambda: y), x)


def sines(x, trips):
    return bridge.for_loop(trips, lambda i, y: y.sin(), x)


def on_a_register(x, count):
    count.add_(1)
    return x * qu.expval(bridge.while_loop(lambda q: x > 0, lambda q: qu.x(q, 0), qu.alloc(1)), "Z").float()


@pytest.mark.parametrize(("program", "target"), [(endless_if_positive, "cpu"), (nested, "xla"), (on_a_register, "cpu")])
def test_a_long_loop_ends_and_changes_no_input(program, target):
    compiled, count = bridge.compile(program, target=target), torch.zeros(())
    for calls in (1, 2):
        assert compiled(torch.tensor(-1.0), count) == -1
        with pytest.raises(KeyboardInterrupt), signalled():
            compiled(torch.tensor(1.0), count)
        assert count == calls
    assert "dynamic_slice" not in compiled.mlir("runtime" if target == "cpu" else "stablehlo")


def test_no_call_back_gets_the_value_of_a_loop_that_was_cut_short():
    compiled = bridge.compile(lambda x, trips: note(sines(x, trips)))
    assert compiled(torch.zeros(()), torch.tensor(1)) == 1
    seen.clear()
    with pytest.raises(KeyboardInterrupt), signalled():
        compiled(torch.ones(()), torch.tensor(2**60))
    assert not seen


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_calls_back_swallow_nothing_that_a_handler_raises(number):
    compiled = bridge.compile(lambda x, trips: bridge.for_loop(trips, lambda i, y: note(y), x))
    assert compiled(torch.zeros(()), torch.tensor(5)) == 5
    for attempt in range(30):  # Each lands at another place in the handler of calls back.
        with pytest.raises(KeyboardInterrupt), signalled(number=number, delay=0.002 + attempt / 7919):
            compiled(torch.zeros(()), torch.tensor(2**60))
    assert compiled(torch.zeros(()), torch.tensor(5)) == 5


def test_a_handler_that_does_not_raise_and_a_call_on_another_thread_keep_their_results():
    compiled, trips = (
        bridge.compile(lambda x, n: bridge.for_loop(n, lambda i, y: y ^ i, x)),
        torch.tensor(4 * 10**7 + 3),
    )
    arguments, handled = (torch.tensor(0), trips), []
    assert compiled(*arguments) == trips  # 0 ^ 1 ^ ... ^ (n - 1) is n if n % 4 == 3.
    with signalled(lambda *_: handled.append(True), delay=0.01):
        assert compiled(*arguments) == trips
    assert handled == [True]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(compiled, *arguments)
        with pytest.raises(KeyboardInterrupt), signalled(delay=0.01):
            compiled(torch.tensor(0), torch.tensor(2**60))
        assert other.result() == trips


def test_heavy_code_without_a_loop_stops_between_ops(monkeypatch):
    def program(x):
        for _ in range(3):
            x = (x @ x).tanh()
        return x

    x, run = torch.randn(8, 8), mailbox.CpuExecutable._run
    assert bridge.export(program, (x,)).compile().executable._interrupter is None
    monkeypatch.setattr(polling, "_MAX_UNPOLLED", 1)
    compiled, finished = bridge.export(program, (x,)).compile(), []
    torch.testing.assert_close(compiled(x), program(x))

    def signalled_at_the_start(*arguments):
        if not finished:
            finished.append(False)
            signal.raise_signal(signal.SIGINT)
        results = run(*arguments)
        finished.append(True)
        return results

    monkeypatch.setattr(mailbox.CpuExecutable, "_run", signalled_at_the_start)
    with signalled(lambda *_: None):
        torch.testing.assert_close(compiled(x), program(x))
    assert finished == [False, True]  # The first run was ended by a poll.


def test_a_short_counted_loop_is_not_polled():
    assert bridge.export(lambda x: sines(x, 1000), (torch.ones(()),)).compile().executable._interrupter is None
