"""One job's part in a sweep, from configuration to table, alone or as one of many ranks."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait

import pandas as pd
from optuna.trial import TrialState

from frnn.config import Config
from frnn.hardware.world import World
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted
from frnn.primitives.interruption import Stopped, stop_at_once, stop_when_ready
from frnn.studies.sweep.checks import sweeps_recipe
from frnn.studies.sweep.journal import Claim, Journal
from frnn.studies.sweep.results import figures, is_complete, merit, write_standings
from frnn.studies.sweep.settings import Sweep, given_keys
from frnn.studies.sweep.setup import SweepSpec, joined
from frnn.studies.sweep.trial import Message, receive, send

log = logging.getLogger(__name__)


Environment = dict[str, str]

# A process that saw these would take itself for one of the launcher's ranks.
_LAUNCHERS = ("OMPI_", "PMI_", "PMIX_", "PALS_", "HYDI_", "MPI_LOCAL", "SLURM_STEP_NUM_TASKS")
_MOST_CPU_WORKERS = 4


class TrialProcess:
    def __init__(self, environment: Environment) -> None:
        self.connection, theirs = Pipe()
        self.orders = 0
        with theirs:
            module = [
                "-P",
                "-m",
                "frnn.studies.sweep.trial",
                str(theirs.fileno()),
                str(os.getpid()),
            ]
            self._process = subprocess.Popen(
                [sys.executable, *module],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def send(self, **message: object) -> None:
        with suppress(ConnectionError):  # `receive` will tell
            send(self.connection, **message)

    @property
    def has_news(self) -> bool:
        return self.connection.poll() or self._process.poll() is not None

    def receive(self) -> Message:
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return receive(self.connection)
        status = self._process.wait()
        if status >= 0:
            return {"event": "died", "cause": f"its process ended with status {status}"}
        hint = ", perhaps for want of memory" * (status == -signal.SIGKILL)
        return {"event": "died", "cause": f"its process died: {signal.strsignal(-status)}{hint}"}

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()


def environments(world: World, workers: int | None, use_gpus: bool) -> list[Environment]:
    """One for each trial that this rank is to train at a time. All ranks call this."""
    from frnn.hardware.binding import own_cores, own_gpus
    from frnn.hardware.gpus import named_slices

    gpus = [gpu.uuid for gpu in own_gpus(world)] if use_gpus else []
    gpus, cores = (named_slices() or gpus) if gpus else [], own_cores()
    host = socket.gethostname()
    everyone = world.allgather((host, [*gpus, *cores]))
    users = Counter(item for where, items in everyone if where == host for item in items)
    threads = int(sum(1 / users[core] for core in cores) + 1e-6)
    usual = len(gpus) or (1 if world.size > 1 else min(threads, _MOST_CPU_WORKERS))
    crowded = any(users[gpu] > 1 for gpu in gpus)
    return divide(os.environ, workers or usual, gpus, threads, crowded)


def divide(
    inherited: Mapping[str, str], workers: int, gpus: Sequence[str], threads: int, crowded: bool
) -> list[Environment]:
    """One GPU a trial even if some are then idle, since more would mean a larger batch."""
    common = {"PJRT_NPROC": str(max(1, threads // workers))}
    if gpus and (crowded or workers > len(gpus)):
        common["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    common |= {name: text for name, text in inherited.items() if not name.startswith(_LAUNCHERS)}
    # So that a network of the user's own is found wherever this process would find it.
    common["PYTHONPATH"] = os.pathsep.join(entry or os.curdir for entry in sys.path)
    if not gpus:
        return [common] * workers
    return [common | {"CUDA_VISIBLE_DEVICES": gpus[k % len(gpus)]} for k in range(workers)]


_TRIALS_A_PROCESS = 8  # few enough to bound what JAX never frees, yet it seldom loads again
_PATIENCE = 0.5  # seconds between looks for a signal


@dataclass
class _Seat:
    environment: Environment
    process: TrialProcess | None = None
    claim: Claim | None = None

    def end_process(self) -> None:
        if self.process:
            self.process.end()
        self.process = None


class Worker:
    def __init__(
        self, plan: SweepSpec, journal: Journal, asked_to_stop: Callable[[], bool]
    ) -> None:
        self._plan, self._journal, self._asked = plan, journal, asked_to_stop
        self._search = plan.sweep.search

    def work(self, environments: Sequence[Environment]) -> None:
        """Until no trial is left to take or, once asked, until those in hand have stopped."""
        seats = list(map(_Seat, environments))
        with ExitStack() as stack:
            for seat in seats:
                stack.callback(self._vacate, seat)
            self._fill(seats)
            while busy := [(s, s.process, s.claim) for s in seats if s.process and s.claim]:
                wait([process.connection for _, process, _ in busy], _PATIENCE)
                for seat, process, claim in busy:
                    if process.has_news:
                        self._hear(seat, process, claim)
                    elif self._asked():
                        process.ask_to_stop()
                if not all(seat.claim for seat, _, _ in busy):
                    self._fill(seats)

    def _fill(self, seats: Sequence[_Seat]) -> None:
        for seat in seats:
            while not seat.claim and not self._asked():
                seat.claim = self._journal.take(self._plan.sweep.trials)
                if not seat.claim:
                    break
                self._start(seat, seat.claim)
            if not seat.claim:
                seat.end_process()

    def _start(self, seat: _Seat, claim: Claim) -> None:
        plan = self._plan
        point = " ".join(f"{key}={claim.point[key]}" for key in self._search.space)
        log.info("trial %d %s: %s", claim.number, "resumes" if claim.resumed else "starts", point)
        try:
            config = self._config(claim)
        except InputError as error:
            self._fail(seat, claim, " ".join(str(error).split()))
            return
        control = plan.trial_config(self._journal.sound_point() or {}, config.out / "control")
        if seat.process and (seat.process.orders >= _TRIALS_A_PROCESS or seat.process.has_news):
            seat.end_process()
        seat.process = seat.process or TrialProcess(seat.environment)
        seat.process.orders += 1
        seat.process.send(
            config=given_keys(config),
            control=given_keys(control),
            data=None if sweeps_recipe(plan.sweep) else plan.record.data,
            validation=plan.record.validation,
            swept=list(self._search.space),
            log=str(plan.folder.log(claim.number)),
        )

    def _hear(self, seat: _Seat, process: TrialProcess, claim: Claim) -> None:
        message = process.receive()
        match message["event"]:
            case "epoch":
                lags = self._report(claim, message)
                if self._asked() and not lags:
                    process.ask_to_stop()
                process.send(enough=lags)
            case "done":
                self._conclude(seat, claim, message)
            case "failed":
                seat.end_process()  # a GPU may be of no more use to it
                self._fail(seat, claim, message["cause"])
            case "died":
                self._bury(seat, claim, message["cause"])
            case "full":
                raise OSError(message["cause"])
            case _:
                raise InputError(f"no trial can train: {message['cause']}")

    def _report(self, claim: Claim, message: Message) -> bool:
        values = [merit(row, self._search.metric) for row in message["history"]]
        return self._journal.report(claim, values)

    def _conclude(self, seat: _Seat, claim: Claim, message: Message) -> None:
        history, config = message["history"], self._config(claim)
        if not config.model.is_baseline:
            self._report(claim, message)  # a kill may have come between checkpoint and report
        found, complete = (
            figures(history, config, self._search.metric),
            is_complete(history, config),
        )
        if complete:
            notes = {"figures": found, "config": message["config"]}
            self._journal.finish(claim, TrialState.COMPLETE, found["value"], **notes)
        else:
            self._journal.finish(claim, TrialState.PRUNED, found["value"], figures=found)
        how = "complete" if complete else f"pruned after {counted(len(history), 'epoch')}"
        log.info("trial %d is %s: %.3f", claim.number, how, found["value"])
        self._tidy(seat, claim)

    def _fail(self, seat: _Seat, claim: Claim, cause: str) -> None:
        self._journal.finish(claim, TrialState.FAIL, None, cause=cause)
        log.warning("trial %d failed: %s", claim.number, cause)
        self._tidy(seat, claim)

    def _bury(self, seat: _Seat, claim: Claim, cause: str) -> None:
        seat.end_process()
        if not self._asked():
            time.sleep(_PATIENCE)  # a scheduler's signal may reach the trial first
        if self._asked():
            self._vacate(seat)
        elif self._journal.crashed(claim, cause):
            log.warning("trial %d failed: %s", claim.number, cause)
            self._tidy(seat, claim)
        else:
            log.warning("trial %d gets another chance: %s", claim.number, cause)
            seat.claim = None

    def _tidy(self, seat: _Seat, claim: Claim) -> None:
        seat.claim = None
        self._plan.folder.slim(claim.number)
        write_standings(self._plan, self._journal)

    def _vacate(self, seat: _Seat) -> None:
        seat.end_process()
        claim, seat.claim = seat.claim, None
        if claim:
            self._journal.leave(claim)

    def _config(self, claim: Claim) -> Config:
        return self._plan.trial_config(claim.point, self._plan.folder.trial(claim.number).path)


def work_on(sweep: Sweep, world: World) -> tuple[SweepSpec, pd.DataFrame]:
    """Train trials until none is left to take, and give the table. All ranks call this."""
    with ExitStack() as stack:
        stack.enter_context(stop_at_once())
        plan = world.on_root(lambda: stack.enter_context(joined(sweep)))
        journal = Journal(plan.folder, sweep.search)
        seats = environments(world, sweep.workers, plan.record.config.training.device != "cpu")
        at_once = sum(world.allgather(len(seats)))
        if world.is_root:
            _announce(sweep, at_once)
        with stop_when_ready() as asked:
            Worker(plan, journal, asked).work(seats)
            if any(world.allgather(asked())):
                if world.is_root:
                    log.info("stopped when asked; the same command carries on")
                raise Stopped(together=True)
            return plan, world.on_root(lambda: _conclude(plan, journal))


def _announce(sweep: Sweep, at_once: int) -> None:
    sampler = sweep.search.sampler
    kind = f"a grid of {counted(sweep.grid_size, 'point')}" if sampler == "grid" else sampler
    log.info("sweep: %s from %s, up to %d at a time", counted(sweep.trials, "trial"), kind, at_once)


def _conclude(plan: SweepSpec, journal: Journal) -> pd.DataFrame:
    table = write_standings(plan, journal, at_end=True)
    if (table.state == "failed").all():
        raise InputError(f"{plan.folder.table}: every trial failed: {table.cause.mode()[0]}")
    return table
