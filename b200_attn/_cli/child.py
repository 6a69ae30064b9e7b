"""Runs work on the GPU in a child process, so that a trap or a hang costs only that work."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from b200_attn._selfcheck import errors

_Message = TypeVar("_Message")

_SECONDS_TO_START = 300.0  # importing torch from a cold disk is no fault of a kernel
_SECONDS_TO_END = 30.0


@dataclass(frozen=True)
class Failure:
    """The last message of a child that did not finish."""

    cause: str
    is_out_of_memory: bool = False


def run(
    work: Callable[..., Iterable[_Message]], *arguments: object, timeout: float
) -> Generator[_Message | Failure, None, None]:
    """What `work(*arguments)` yields in a new process, which has `timeout` seconds for each.

    When the generator ends or is closed, the child is killed, with whatever it has started.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_main, args=(sender, work, arguments))
    child.start()
    sender.close()
    try:
        try:
            _receive(receiver, _SECONDS_TO_START)
            while (message := _receive(receiver, timeout)) is not None:
                yield message  # type: ignore[misc]
        except EOFError:
            wait([child.sentinel], _SECONDS_TO_END)  # for its own exit status
            raise
        finally:
            assert child.pid is not None
            with contextlib.suppress(ProcessLookupError):  # it may have no group yet
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.join(_SECONDS_TO_END)
            receiver.close()
    except TimeoutError as error:
        yield Failure(str(error))
    except EOFError:
        yield Failure(f"the process ended with status {child.exitcode}")


def _receive(receiver: Connection, timeout: float) -> object:
    if not receiver.poll(timeout):
        raise TimeoutError(f"stopped after {timeout:g} s without an answer")
    return receiver.recv()


def _main(
    sender: Connection, work: Callable[..., Iterable[object]], arguments: tuple[object, ...]
) -> None:
    """Sends a greeting, then the messages, and then None."""
    os.setsid()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    sender.send("started")
    try:
        for message in work(*arguments):
            sender.send(message)
    except Exception as error:
        sender.send(Failure(errors.in_one_line(error), errors.is_out_of_memory(error)))
    sender.send(None)


def _end_with_the_parent() -> None:
    """In a group of its own, the child misses the signal that ends the parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
