"""Serves MiniLM with `onnxjit serve` and with FastAPI on ONNX Runtime, and checks every answer."""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from bench.method import ORT, OURS, SETTLE, heading, row, start
from bench.models import CACHE, model_path
from bench.worker import Worker
from bench.workloads import Workload
from onnxjit.serving.protocol import HEADER_LENGTH

_FEEDS, _CLIENTS, _OVERLOAD, _THREADS = 61, 8, 10, 2
SHAPES = _SMALL, _LARGE = (1, 16), (4, 128)
_HEALTH = b"GET /v2/health/ready HTTP/1.1\r\nHost: x\r\n\r\n"


class Server:
    """A server's process, and a client that takes little of the cores that it shares with it."""

    def __init__(self, process: subprocess.Popen, port: int, ready: float) -> None:
        self.process, self.port, self.ready = psutil.Process(process.pid), port, ready
        self._idle: list = []

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def resident_mb(self) -> float:
        return sum(x.memory_info().rss for x in self.processes()) / 2**20

    def idle_share(self, seconds: float = 5) -> float:
        before = sum(sum(x.cpu_times()[:2]) for x in self.processes())
        time.sleep(seconds)
        return (sum(sum(x.cpu_times()[:2]) for x in self.processes()) - before) / seconds

    async def ask(self, request: bytes) -> tuple[int, int, bytes]:
        """The status, the length of the answer's JSON, and the body."""
        while self._idle and self._idle[-1][2] < time.monotonic() - 2:  # the server may close it
            self._idle.pop()[1].close()
        reader, writer, *_ = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 20)
        )
        writer.write(request)
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")[:-2]
        headers = dict(line.split(": ", 1) for line in lines)
        body = await reader.readexactly(int(headers["content-length"]))
        self._idle.append((reader, writer, time.monotonic()))
        return int(status.split()[1]), int(headers.get(HEADER_LENGTH.lower(), 0)), body


def started(engine: str, threads: int = _THREADS) -> contextlib.AbstractContextManager[Server]:
    path, peer = model_path("minilm"), Path(__file__).with_name("fastapi_peer.py")
    ours = ["-m", "onnxjit", "serve", path, "--port", "{port}", "--threads", threads]
    return launched(
        [sys.executable, *(ours if engine == OURS else [peer, path, "{port}", threads])]
    )


@contextlib.contextmanager
def launched(command: list) -> Iterator[Server]:
    """Runs a server until it is ready. A free port takes the place of the word `{port}`."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [str(port if word == "{port}" else word) for word in command]
    own = {"ONNXJIT_CACHE": str(CACHE / "onnxjit"), "ORT_DISABLE_TELEMETRY": "1"}
    begin, quiet = time.monotonic(), subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, env=os.environ | own) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise SystemExit(f"This server did not start: {' '.join(command)}")
                time.sleep(0.01)
            yield Server(process, port, time.monotonic() - begin)
        finally:
            process.terminate()


def _is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(_HEALTH)
        return client.recv(12).endswith(b"200")
    return False


def _request(feed: dict[str, np.ndarray], number: int) -> bytes:
    inputs = [
        {"name": name, "shape": x.shape, "datatype": "INT64"}
        | {"parameters": {"binary_data_size": x.nbytes}}
        for name, x in feed.items()
    ]
    message = {"id": str(number), "inputs": inputs, "parameters": {"binary_data_output": True}}
    body = b"".join([head := json.dumps(message).encode(), *feed.values()])
    lengths = f"Content-Length: {len(body)}\r\n{HEADER_LENGTH}: {len(head)}"
    return f"POST /v2/models/model/infer HTTP/1.1\r\nHost: x\r\n{lengths}\r\n\r\n".encode() + body


class Load:
    """Requests of one shape. Each answer must have the bits that the engine gives here."""

    def __init__(self, server: Server, engine: str, shape: tuple[int, int]) -> None:
        library, self._server = __import__(engine), server
        (options := library.SessionOptions()).intra_op_num_threads = _THREADS
        session = library.InferenceSession(model_path("minilm"), options)
        feeds = list(map(Workload("minilm", shape).feed, range(_FEEDS)))
        self._cases = itertools.cycle(
            [
                (str(n), _request(x, n), session.run(None, x)[0].tobytes())
                for n, x in enumerate(feeds)
            ]
        )
        self.statuses: collections.Counter[int] = collections.Counter()
        self.seconds: list[float] = []

    async def _send(self, due: float) -> None:
        number, request, expected = next(self._cases)
        status, length, body = await self._server.ask(request)
        self.statuses[status] += 1
        if status == 200:
            self.seconds.append(time.monotonic() - due)
            if json.loads(body[:length])["id"] != number or not body.endswith(expected):
                raise SystemExit("An answer was wrong, or another request's.")
        elif status != 503:
            raise SystemExit(f"An answer had the status {status}.")

    def one_by_one(self, seconds: float) -> float:
        """The median seconds of a request on a plain socket, which adds the least of its own."""
        times, end = [], time.monotonic() + seconds
        with socket.create_connection(("127.0.0.1", self._server.port), timeout=10) as client:
            while (begin := time.monotonic()) < end:
                _, request, expected = next(self._cases)
                client.sendall(request)
                answer = client.recv(1 << 20)
                while not answer.endswith(expected):  # a wrong answer ends in the timeout
                    answer += client.recv(1 << 20)
                times.append(time.monotonic() - begin)
        return median(times)

    async def in_turn(self, seconds: float) -> float:
        """The answers a second for clients that each wait for theirs."""
        self.statuses.clear(), self.seconds.clear()
        begin = time.monotonic()

        async def client() -> None:
            while (now := time.monotonic()) < begin + seconds:
                await self._send(now)

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))
        return self.statuses[200] / (time.monotonic() - begin)

    async def at_rate(self, seconds: float, rate: float) -> float:
        """The same for a schedule, whatever the answers. Times count from when each was due."""
        self.statuses.clear(), self.seconds.clear()
        begin = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for due in begin + np.arange(0, seconds, 1 / rate):
                await asyncio.sleep(due - time.monotonic())
                group.create_task(self._send(due))
        return self.statuses[200] / (time.monotonic() - begin)


async def side_by_side(rounds: int) -> None:
    engines, figures = (OURS, ORT), collections.defaultdict(lambda: ([], []))
    for side, engine in list(enumerate(engines)) * 4:
        with started(engine) as server:
            figures["Ready, s"][side].append(server.ready)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(started(engine)) for engine in engines]
        workers = [stack.enter_context(Worker()) for _ in engines]
        loads = [
            [Load(*x, shape) for shape in (_SMALL, _LARGE)]
            for x in zip(servers, engines, strict=True)
        ]
        for engine, worker in zip(engines, workers, strict=True):
            start(worker, engine, Workload("minilm", _SMALL), _THREADS)
        for side in [0, 1] * rounds:
            await asyncio.sleep(SETTLE)
            alone, (small, large) = workers[side].call("latency", 0.5), loads[side]
            await asyncio.sleep(SETTLE)
            served = small.one_by_one(0.5)
            figures["Added to a request of 1×16, ms"][side].append((served - alone) * 1e3)
            figures["Requests a second of 1×16"][side].append(await small.in_turn(1.5))
            figures["Requests a second of 4×128"][side].append(await large.in_turn(1.5))
        for side, server in enumerate(servers):
            figures["Resident MB"][side].append(server.resident_mb())
            figures["Idle, % of a core"][side].append(100 * server.idle_share())
    heading(
        "MiniLM over HTTP, with binary tensors", "Figure", "onnxjit", "FastAPI with ORT", "Ratio"
    )
    for name, (ours, theirs) in figures.items():
        ratio = f"{median(np.divide(ours, theirs)):.2f}" if "second" in name else ""
        row(name, f"{median(ours):.2f}", f"{median(theirs):.2f}", ratio)


async def overload(seconds: float) -> None:
    async def phase(name: str, work) -> float:
        task, memory, health = asyncio.create_task(work), [], []
        while not (await asyncio.wait([task], timeout=0.5))[0]:
            begin = time.monotonic()
            await server.ask(_HEALTH)
            health.append(time.monotonic() - begin)
            memory.append(server.resident_mb())
        halves = (max(x) for x in np.array_split(memory, 2))
        figures = load.statuses[503], median(load.seconds) * 1e3, max(health) * 1e3, *halves
        row(name, f"{task.result():.1f}", *(f"{x:.0f}" for x in figures))
        return task.result()

    with started(OURS) as server:
        await (load := Load(server, OURS, _LARGE)).in_turn(1)
        columns = "Answered/s", "Refused", "Median, ms", "Slowest health, ms", "MB", "MB later"
        heading(f"MiniLM at 4×128, under {_OVERLOAD} times its load", "Phase", *columns)
        usual = await phase("before", load.in_turn(seconds / 6))
        await phase("overload", load.at_rate(seconds, _OVERLOAD * usual))
        await phase("after", load.in_turn(seconds / 6))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of overload")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if options.rounds:
        asyncio.run(side_by_side(options.rounds))
    if options.seconds:
        asyncio.run(overload(options.seconds))


if __name__ == "__main__":
    main()
