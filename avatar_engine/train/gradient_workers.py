"""Sharing each step's gradients among processes, through accelerate.

The first process runs the whole job. The others only compute gradients for the weights that it
sends them, so they hold no state. They are started here, or by `accelerate launch`.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast, broadcast_object_list, gather_object, patch_environment
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from avatar_engine.core.errors import AvatarError
from avatar_engine.train.losses import Item, Objective
from avatar_engine.train.student import Student

_HELPER_WAITS = timedelta(days=7)  # through whole epochs
_FIRST_WAITS = timedelta(minutes=20)


class GradientWorkers:
    """The processes that share a step, as seen from any one of them."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self.size = accelerator, accelerator.num_processes

    def backward(self, student: Student, items: Sequence[Item], objective: Objective) -> float:
        """As `Student.backward`, with the items divided among the processes."""
        if self.size == 1:
            return student.backward(items, objective)
        edges = [len(items) * n // self.size for n in range(self.size + 1)]
        shares = [items[edges[n] : edges[n + 1]] for n in range(self.size)]
        try:
            broadcast_object_list([(student.spec, shares, objective)])
            _agreed(0.0)
            return self._share(student, shares[0], objective)
        except RuntimeError as error:
            raise AvatarError(f"a training process was lost: {error}") from None

    def serve(self) -> None:
        student = None
        while order := broadcast_object_list([None])[0]:
            spec, shares, objective = order
            try:
                if student is None or student.spec != spec:
                    student = Student(spec, str(self.accelerator.device))
            except AvatarError as error:
                _agreed(str(error))
            assert student is not None
            _agreed(0.0)
            self._share(student, shares[self.accelerator.process_index], objective)

    def _share(self, student: Student, items: Sequence[Item], objective: Objective) -> float:
        with torch.no_grad():
            weights = broadcast(parameters_to_vector(student.weights))
            if not self.accelerator.is_main_process:
                vector_to_parameters(weights, student.weights)
        outcome: float | str
        try:
            outcome = student.backward(items, objective)
        except AvatarError as error:
            outcome = str(error)
        loss, gradients = _agreed(outcome), [weight.grad for weight in student.weights]
        total = self.accelerator.reduce(parameters_to_vector(gradients), "sum")
        vector_to_parameters(total, gradients)
        return loss


def _agreed(outcome: float | str) -> float:
    """The sum of all the processes' numbers. If one has a failure to tell instead, all raise it."""
    outcomes = gather_object([outcome])
    if failed := [each for each in outcomes if isinstance(each, str)]:
        raise AvatarError(failed[0])
    return float(sum(outcomes))


def help_if_launched() -> None:
    """Under `accelerate launch`, every process but the first ends here."""
    if int(os.environ.get("RANK", 0)) and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        workers = GradientWorkers(accelerator := _accelerator(not torch.cuda.is_available()))
        workers.serve()
        accelerator.end_training()
        raise SystemExit(0)


@contextmanager
def started(processes: int | None, device: str | None, **options: Any) -> Iterator[GradientWorkers]:
    """By default there is a process for each GPU. `options` go to the `Accelerator`."""
    on_cpu = not torch.cuda.is_available() or device == "cpu"
    size = processes or (1 if on_cpu or device else torch.cuda.device_count())
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(AcceleratorState._reset_state, True)
        helpers, place = [], {}
        if size > 1 and "WORLD_SIZE" not in os.environ:
            place = _place(size, on_cpu)
            for rank in map(str, range(1, size)):
                own = {**os.environ, **place, "RANK": rank, "LOCAL_RANK": rank}
                helpers.append(subprocess.Popen([sys.executable, "-m", __name__], env=own))
                stack.callback(helpers[-1].wait)
                stack.callback(helpers[-1].kill)
        with patch_environment(**place):
            workers = GradientWorkers(accelerator := _accelerator(on_cpu, **options))
        try:
            yield workers
        except BaseException:
            _abandon(accelerator)
            raise
        if workers.size > 1:
            broadcast_object_list([None])
        accelerator.end_training()


def _abandon(accelerator: Any) -> None:
    """An orderly end of an NCCL group would wait for helpers that are waiting for an order."""
    if not (accelerator.num_processes > 1 and torch.distributed.get_backend() == "nccl"):
        accelerator.end_training()
        return
    for tracker in accelerator.trackers:
        tracker.finish()
    torch.distributed.distributed_c10d._abort_process_group()


def _accelerator(on_cpu: bool, **options: Any) -> Any:
    patience = _HELPER_WAITS if int(os.environ.get("RANK", 0)) else _FIRST_WAITS
    group = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=patience)
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return Accelerator(cpu=on_cpu, kwargs_handlers=[group] if several else [], **options)


def _place(size: int, on_cpu: bool) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": 0, "LOCAL_RANK": 0}
    place |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    if on_cpu:
        place |= {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": max(1, torch.get_num_threads() // size),
        }
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    return {name: str(value) for name, value in place.items()}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process ends this one
    try:
        help_if_launched()
    except (RuntimeError, AvatarError) as error:
        sys.exit(f"A training process ends: {str(error).splitlines()[0]}")
