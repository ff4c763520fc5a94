"""One engine with one model, in a process of its own.

The worker reads a method's name and arguments from each line of its input, and answers with a
line. It imports nothing heavy before it is told to start, so that it can time that too.
"""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

_CPU, _OPENCL = "CPUExecutionProvider", "OpenCLExecutionProvider"
_PROVIDERS = {
    "": [_CPU],
    "half": [_CPU],
    "skip": [_CPU],
    "opencl": [_OPENCL],
    "webgpu": [("WebGpuExecutionProvider", {"device_id": 0})],
    "split": [(_OPENCL, {"exclude_ops": "Add,Softmax"}), _CPU],
}
"""By what follows a colon in the engine's name."""


def _open_tinygrad(path: str, beam: str) -> Callable[[dict], list]:
    """Under its JIT, on the device that onnxjit calls opencl:0. `beam` makes it search kernels."""
    import onnxjit

    ours = onnxjit.devices.get("opencl:0")
    # pyopencl brings its own loader, which alone knows of drivers that pip installed.
    loaded = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    loader = next(name for name in loaded if "libOpenCL" in name)
    os.environ.update(DEV="CL", OPENCL_PATH=loader, JITBEAM=beam or "0")
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    if not ours.description.startswith(theirs := Device["CL"].device_name.strip()):
        raise SystemExit(f"tinygrad took {theirs}, and onnxjit {ours.description}.")
    runner = OnnxRunner(path)
    jitted = TinyJit(lambda **feed: [y.realize() for y in runner(feed).values()], prune=True)

    def run(feed: dict) -> list:
        for _ in range(1 if jitted.cnt else 3):  # its second call is the one that it records
            outputs = jitted(**{name: Tensor(x).realize() for name, x in feed.items()})
        return [y.numpy() for y in outputs]

    return run


def _open_webgpu_plugin(path: str, threads: int) -> Callable[[dict], list]:
    """ONNX Runtime's own provider, on its first adapter."""
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    device = next(x for x in ort.get_ep_devices() if x.ep_name == plugin.get_ep_name())
    options.add_provider_for_devices([device], {})
    session = ort.InferenceSession(path, options)
    if session.get_providers()[0] != plugin.get_ep_name():
        raise SystemExit("ONNX Runtime's WebGPU provider did not start.")
    return lambda feed: session.run(None, feed)


def _open_booster(engine: str, path: Path, threads: int) -> Callable[[dict], list]:
    """LightGBM's own model. These peers give only the last column of the last output."""
    if engine == "lightgbm":
        import lightgbm

        booster = lightgbm.Booster(model_file=path)
        return lambda feed: [booster.predict(feed["X"], num_threads=threads)]
    import lleaves

    (compiled := lleaves.Model(str(path))).compile(use_fp64=False)
    return lambda feed: [compiled.predict(feed["X"], n_jobs=threads if len(feed["X"]) > 1 else 1)]


def _open(engine: str, path: str, threads: int) -> Callable[[dict], list]:
    engine, _, variant = engine.partition(":")
    if engine == "tinygrad":
        return _open_tinygrad(path, variant)
    if (engine, variant) == ("onnxruntime", "webgpu"):
        return _open_webgpu_plugin(path, threads)
    if engine in ("lightgbm", "lleaves"):
        return _open_booster(engine, Path(path).with_suffix(".txt"), threads)
    if engine == "openvino":
        import openvino

        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "CACHE_DIR": str(Path(os.environ["ONNXJIT_CACHE"]).with_name("openvino")),
        }
        if variant == "default":  # which is bfloat16 where the processor has instructions for it
            del config["INFERENCE_PRECISION_HINT"]
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        return lambda feed: list(request.infer(feed, share_inputs=True).values())
    ort = __import__(engine)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    if engine == "onnxjit":
        options.strict, options.precision = True, "half" if variant == "half" else "float32"
        if variant == "skip":
            options.skip_padding = True
    else:  # a loop whose state grows would have it log a warning in each round, and be timed so
        options.log_severity_level = 3
    session = ort.InferenceSession(path, options, providers=_PROVIDERS[variant])
    return lambda feed: session.run(None, feed)


def _numbers(output: Any) -> Any:
    """An output as an array of numbers. A string counts as its checksum."""
    import numpy as np

    if isinstance(output, list):
        return np.array([list(row.values()) for row in output])
    return np.array([zlib.crc32(x.encode()) for x in output]) if output.dtype.hasobject else output


def _count_compiles() -> list:
    from onnxjit.execution import compiling

    calls, compile_model = [], compiling.compile_model
    compiling.compile_model = lambda *arguments: calls.append(1) or compile_model(*arguments)
    return calls


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def peak_memory() -> float:
    """Resident MB, with the pages of mapped files. Unlike `ru_maxrss`, not the parent's."""
    return _megabytes("VmHWM")


class _Engine:
    def start(self, engine: str, path: str, threads: int, model: str, shape: list[int]) -> float:
        """Seconds from import to first result."""
        self._started = start = time.perf_counter()
        from bench.workloads import Workload

        self._feeds_for = lambda shape: [Workload(model, tuple(shape)).feed(i) for i in (0, 1)]
        self._feeds = self._feeds_for(shape)
        self._before_engine = time.perf_counter() - start
        self._run = _open(engine, path, threads)
        self._run(self._feeds[0])
        return time.perf_counter() - start

    def finish(self) -> float:
        """Seconds from import until no thread is left that an exit would wait for."""
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        return time.perf_counter() - self._started

    def resident_memory(self) -> float:
        return _megabytes("VmRSS")

    def floor(self) -> float:
        """What the start would have taken with nothing to load: NumPy, the feed and a usual run."""
        return self._before_engine + min(map(self._timed, range(3)))

    def peak(self, threads: int) -> float:
        """The best of many tries, since a shared machine has slow seconds."""
        from onnxjit.tools.profile import peak_flops

        return max(time.sleep(0.3) or peak_flops(threads) for _ in range(15))

    def flops(self, path: str, threads: int, model: str, shape: list[int]) -> int:
        """The plan's multiplies and adds, done the direct way."""
        import onnxjit
        from bench.workloads import Workload
        from onnxjit.tools.profile import profile

        session = onnxjit.InferenceSession(
            path, onnxjit.SessionOptions(intra_op_num_threads=threads)
        )
        found = profile(session, Workload(model, tuple(shape)).feed(0), [0])
        return sum(timing.flops for timing in found.timings)

    peak_memory = staticmethod(peak_memory)

    def has_imported(self, module: str) -> bool:
        return module in sys.modules

    def save_outputs(self, path: str) -> None:
        import numpy as np

        np.savez(path, *(_numbers(y) for feed in self._feeds for y in self._run(feed)))

    def last_column(self) -> list[float]:
        last = _numbers(self._run(self._feeds[0])[-1])
        return last.reshape(len(last), -1)[:, -1].tolist()

    def _timed(self, turn: int) -> float:
        start = time.perf_counter()
        self._run(self._feeds[turn % 2])
        return time.perf_counter() - start

    def latency(self, seconds: float) -> float:
        self._timed(1)  # wakes the threads and refills the caches
        times: list[float] = []
        end = time.perf_counter() + seconds
        while time.perf_counter() < end or len(times) < 2:
            times.append(self._timed(len(times)))
        return statistics.median(times)

    def generate(self, engine: str, path: str, threads: int, prompt: list[int], count: int) -> dict:
        """Greedy tokens, the seconds that each took, and the plans that were compiled for each."""
        import numpy as np

        if not hasattr(self, "_compiled"):
            self._compiled = _count_compiles() if engine == "onnxjit" else []
            self._run = _open(engine, path, threads)
        cache, ids = [np.zeros((1, 3, 0, 64), np.float32)] * 60, prompt
        result: dict[str, list] = {"tokens": [], "seconds": [], "compiles": []}
        for _ in range(count):
            self._compiled.clear()
            start = time.perf_counter()
            feed = {"input_ids": np.array([ids])} | {f"past.{i}": x for i, x in enumerate(cache)}
            logits, *cache = self._run(feed)
            ids = [int(logits[0, -1].argmax())]
            step = ids[0], time.perf_counter() - start, len(self._compiled)
            for values, value in zip(result.values(), step, strict=True):
                values.append(value)
        return result

    def first_over_repeated(self, shape: list[int]) -> float:
        feeds = self._feeds_for(shape)
        self._timed(0)
        self._feeds = feeds
        return self._timed(0) / statistics.median(map(self._timed, range(5)))


class Worker:
    """The parent's handle: `worker.call("latency", 1.0)`."""

    environment: ClassVar[dict[str, str]] = {}
    """Further variables for all workers."""

    def __init__(
        self,
        cache: object = None,
        python: object = sys.executable,
        module: str = "bench.worker",
        source: Path | None = None,
    ) -> None:
        """onnxjit's usual cache is the benchmark's own, which holds no tuning results.

        `python` is a path, or a list with a whole command. `source` has another onnxjit.
        """
        from bench.models import CACHE

        own = {"ONNXJIT_CACHE": str(CACHE / "onnxjit"), "ORT_DISABLE_TELEMETRY": "1"}
        own |= self.environment | ({"ONNXJIT_CACHE": str(cache)} if cache else {})
        own |= {"PYTHONPATH": str(source)} if source else {}
        self._process = subprocess.Popen(
            [*(python if isinstance(python, list) else [python]), "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[1],
            env=os.environ | own,
        )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def call(self, *request: object) -> Any:
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"A worker died during {request}.")
        return json.loads(answer)


def serve(engine: object) -> None:
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments)), flush=True)


if __name__ == "__main__":
    serve(_Engine())
