"""Check, train, resume and evaluate environments that hold real resources, and report any harm.

python benchmarks/resource_envs.py [NAME ...] [--scenarios default workers ...] [--verbose]

Each environment logs what it acquires and releases, and every violation that it detects. The
script prints one line for each environment and scenario, and exits with status 1 on any harm.
It needs `cc`. The FMU is included if FMPy and PythonFMU are installed.
"""

import argparse
import collections
import contextlib
import ctypes
import fcntl
import importlib.util
import os
import queue
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from multiprocessing import shared_memory
from pathlib import Path

import gymnasium
import numpy as np

STEPS, EPISODE_STEPS, SEAT_TIMEOUT = 512, 16, 40.0
SETTINGS = {"eval_episodes": 2}
SCENARIOS = ("default", "exception", "interrupt", "workers", "seeds")
C_SOURCE = """#include <stdlib.h>
double *create(void) { return calloc(1, sizeof(double)); }
void destroy(double *handle) { free(handle); }
double add(double *handle, double value) { return *handle += value; }
double level;
"""
FMU_SOURCE = """from pythonfmu import Fmi2Causality, Fmi2Slave, Real
class Integrator(Fmi2Slave):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.level = self.inflow = 0.0
        self.register_variable(Real("level", causality=Fmi2Causality.output))
        self.register_variable(Real("inflow", causality=Fmi2Causality.input))
    def do_step(self, current_time, step_size):
        self.level += self.inflow
        return True
"""


def log_event(kind, text):
    """Append to the event log, which worker processes share."""
    with open("../events.log", "a") as file:
        file.write(f"{kind}\t{text}\n")


class Plant(gymnasium.Env):
    """An integrator. Subclasses keep its level in a resource; `expected` is the true level."""

    observation_space = gymnasium.spaces.Box(-50, 50, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.expected, self.time, self.closed, self.token = 0.0, 0, False, uuid.uuid4().hex
        self.acquire_resource()
        log_event("open", self.token)

    def __setattr__(self, name, value):
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("acritic") and name not in ("np_random", "_np_random"):
            log_event("harm", f"{caller} assigned {name}")
        super().__setattr__(name, value)

    def acquire_resource(self):
        pass

    def release_resource(self):
        pass

    def start_episode(self):
        pass

    def add_inflow(self, value):
        return self.expected + value

    def require_open(self):
        if self.closed:
            log_event("harm", "used or closed after close")
            raise RuntimeError("The plant is closed.")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.require_open()
        self.expected, self.time = 0.0, 0
        self.start_episode()
        self.expected = self.add_inflow(float(self.np_random.uniform(-2, 2)))
        return np.array([self.expected], np.float32), {}

    def step(self, action):
        self.require_open()
        level = self.add_inflow(float(action[0]))
        # Probing interleaves instances in order to detect this, and discards the transitions.
        if abs(level - self.expected - float(action[0])) > 1e-9 and not any(
            "probing" in frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)
        ):
            log_event("harm", "corrupted dynamics")
        self.expected, self.time = level, self.time + 1
        return np.array([level], np.float32), -abs(level), False, self.time >= EPISODE_STEPS, {}

    def close(self):
        self.require_open()
        self.closed = True
        self.release_resource()
        log_event("close", self.token)


class SolverPerInstance(Plant):
    pid = None

    def acquire_resource(self):
        self.solver = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self.solver.pid

    def add_inflow(self, value):
        os.write(self.solver.stdin.fileno(), f"{self.expected + value}\n".encode())
        return float(self.solver.stdout.readline())

    def release_resource(self):
        if self.pid != self.solver.pid:
            log_event("harm", "would signal a pid that it didn't start")
        with self.solver:
            self.solver.kill()


class SolverPerEpisode(SolverPerInstance):
    def start_episode(self):
        self.release_resource()
        self.acquire_resource()


class NativeHandle(Plant):
    def acquire_resource(self):
        self.library = ctypes.CDLL("../plant.so")
        self.library.create.restype = ctypes.c_void_p
        self.library.add.restype = ctypes.c_double
        self.handle = self.library.create()

    def start_episode(self):
        ctypes.c_double.from_address(self.handle).value = 0.0

    def add_inflow(self, value):
        return self.library.add(ctypes.c_void_p(self.handle), ctypes.c_double(value))

    def release_resource(self):
        self.library.destroy(ctypes.c_void_p(self.handle))


class NativeGlobal(NativeHandle):
    def acquire_resource(self):
        super().acquire_resource()
        super().release_resource()
        self.handle = ctypes.addressof(ctypes.c_double.in_dll(self.library, "level"))

    def release_resource(self):
        pass


class Fmu(Plant):
    def acquire_resource(self):
        import fmpy

        self.directory = tempfile.TemporaryDirectory()
        fmpy.extract("../Integrator.fmu", self.directory.name)
        description = fmpy.read_model_description(self.directory.name)
        self.fmu = fmpy.instantiate_fmu(self.directory.name, description)

    def start_episode(self):
        self.fmu.setReal([0], [0.0])

    def add_inflow(self, value):
        self.fmu.setReal([1], [value])
        self.fmu.doStep(self.time, 1.0)
        return self.fmu.getReal([0])[0]

    def release_resource(self):
        self.fmu.freeInstance()
        self.directory.cleanup()


class NumberedFiles(Plant):
    """Numbers its result files from the first index that is unused at construction."""

    def acquire_resource(self):
        self.index = len(list(Path().glob("result_*.csv")))

    def start_episode(self):
        self.write_result(self.index)
        self.index += 1

    def write_result(self, index):
        path = Path(f"result_{index}.csv")
        if path.exists():
            log_event("harm", "overwrote a result file")
        path.write_text(self.token)


class ClassNumberedFiles(NumberedFiles):
    next_index = 0

    def start_episode(self):
        self.write_result(ClassNumberedFiles.next_index)
        ClassNumberedFiles.next_index += 1


class ScratchFile(Plant):
    def start_episode(self):
        Path("state.txt").write_text("0")

    def add_inflow(self, value):
        level = float(Path("state.txt").read_text()) + value
        Path("state.txt").write_text(repr(level))
        return level


class LockFile(Plant):
    def acquire_resource(self):
        Path("plant.lock").touch(exist_ok=False)

    def release_resource(self):
        Path("plant.lock").unlink()


class Database(Plant):
    """Logs each episode in one transaction, which holds the database's write lock."""

    def acquire_resource(self):
        self.database = sqlite3.connect("plant.db", timeout=0.2)
        self.database.execute("create table if not exists inflows (value)")

    def add_inflow(self, value):
        self.database.execute("insert into inflows values (?)", (value,))
        if self.time + 1 >= EPISODE_STEPS:
            self.database.commit()
        return self.expected + value

    def release_resource(self):
        self.database.close()


class OneSeat(Plant):
    seat_count, timeout = 1, 0.0

    def acquire_resource(self):
        deadline = time.monotonic() + self.timeout
        while True:
            for index in range(self.seat_count):
                seat = open(f"../{type(self).__name__}{index}", "a")  # noqa: SIM115
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self.seat = seat
                    return
                seat.close()
            if time.monotonic() >= deadline:
                if self.timeout:
                    log_event("harm", "deadlock on a licence seat")
                raise RuntimeError(f"All {self.seat_count} licence seats are in use.")
            time.sleep(0.05)

    def release_resource(self):
        self.seat.close()


class TwoSeats(OneSeat):
    seat_count = 2


class ThreeSeats(OneSeat):
    seat_count = 3


class OneBlockingSeat(OneSeat):
    timeout = SEAT_TIMEOUT


class ThreeBlockingSeats(OneBlockingSeat):
    seat_count = 3


class BlockingSeatPerEpisode(OneBlockingSeat):
    seat = None

    def acquire_resource(self):
        pass

    def start_episode(self):
        if self.seat is None:
            super().acquire_resource()

    def add_inflow(self, value):
        if self.time + 1 >= EPISODE_STEPS:
            self.release_resource()
        return self.expected + value

    def release_resource(self):
        if self.seat is not None:
            super().release_resource()
        self.seat = None


class FixedPort(Plant):
    def acquire_resource(self):
        self.server = socket.create_server(("127.0.0.1", int(Path("../port").read_text())))

    def release_resource(self):
        self.server.close()


class BackgroundThread(Plant):
    def acquire_resource(self):
        self.requests, self.replies = queue.Queue(), queue.Queue()
        self.thread = threading.Thread(target=self.serve_requests, daemon=True)
        self.thread.start()

    def serve_requests(self):
        for value in iter(self.requests.get, None):
            self.replies.put(self.expected + value)

    def add_inflow(self, value):
        self.requests.put(value)
        return self.replies.get()

    def release_resource(self):
        self.requests.put(None)
        self.thread.join()


class TemporaryDirectory(Plant):
    def acquire_resource(self):
        self.directory = tempfile.TemporaryDirectory()

    def add_inflow(self, value):
        path = Path(self.directory.name, "input.txt")
        path.write_text(repr(self.expected + value))
        return float(path.read_text())

    def release_resource(self):
        self.directory.cleanup()


class SharedMemory(Plant):
    def acquire_resource(self):
        self.memory = shared_memory.SharedMemory(create=True, size=8)

    def add_inflow(self, value):
        with self.memory.buf.cast("d") as levels:
            levels[0] = self.expected + value
            return levels[0]

    def release_resource(self):
        self.memory.close()
        self.memory.unlink()


def list_subclasses(base):
    return [each for child in base.__subclasses__() for each in (child, *list_subclasses(child))]


def raise_error(report):
    raise ZeroDivisionError


def run_scenario(scenario, env):
    import acritic

    def train(**options):
        return acritic.train("ppo", env, STEPS, out=scenario, **SETTINGS, **options)

    if scenario == "default":
        print(acritic.check(env))
        train()
        acritic.evaluate(acritic.resume(scenario, env, 2 * STEPS).policy, env, episodes=4)
    elif scenario == "exception":
        with contextlib.suppress(ZeroDivisionError):
            train(callback=raise_error)
    elif scenario == "interrupt":
        with contextlib.suppress(KeyboardInterrupt):
            train(callback=lambda report: signal.raise_signal(signal.SIGINT))
    else:
        try:
            if scenario == "seeds":
                acritic.train_many("ppo", env, STEPS, seeds=2, out=scenario, **SETTINGS)
            else:
                train(workers=2)
        except acritic.AcriticError as error:  # a rejection that names the option is harmless
            if f"{scenario}=2 can't be used" not in str(error):
                raise


def measure_harm(scenario, env, output):
    """Run `scenario`, and return the number of instances built and the count of each harm."""
    Path("../events.log").write_text("")
    harms = collections.Counter()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            run_scenario(scenario, env)
    except Exception as error:
        traceback.print_exc(file=output)
        harms[f"{type(error).__name__}: {error}"] += 1
    events = [line.split("\t") for line in Path("../events.log").read_text().splitlines()]
    harms.update(text for kind, text in events if kind == "harm")
    counts = collections.Counter(kind for kind, _ in events)
    harms["never closed"] = counts["open"] - counts["close"]
    return counts["open"], +harms


def build_resources(has_fmu):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "plant.so"],
        input=C_SOURCE,
        text=True,
        check=True,
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        Path("port").write_text(str(server.getsockname()[1]))
    if has_fmu:
        Path("integrator.py").write_text(FMU_SOURCE)
        subprocess.run(
            [sys.executable, "-m", "pythonfmu", "build", "-f", "integrator.py"], check=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="environment classes; by default all")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=["default"])
    parser.add_argument("--verbose", action="store_true", help="show acritic's own output")
    arguments = parser.parse_args()
    envs = {env.__name__: env for env in list_subclasses(Plant)}
    if not all(map(importlib.util.find_spec, ["fmpy", "pythonfmu"])):
        del envs["Fmu"]
    failed = False
    with (
        tempfile.TemporaryDirectory() as root,
        contextlib.chdir(root),
        open(os.devnull, "w") as null,
    ):
        build_resources("Fmu" in envs)
        for name in arguments.names or envs:
            for scenario in arguments.scenarios:
                with contextlib.chdir(tempfile.mkdtemp(dir=root)):
                    output = sys.stdout if arguments.verbose else null
                    instance_count, harms = measure_harm(scenario, envs[name], output)
                outcome = "; ".join(f"{harm} ({count}x)" for harm, count in harms.items())
                print(
                    f"{name:24}{scenario:10}{instance_count:4} instances  {outcome or 'ok'}",
                    flush=True,
                )
                failed |= bool(harms)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
