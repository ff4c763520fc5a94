"""Plans over several queues: their fences, the checker, and what loading refuses."""

import dataclasses
import random
import threading
import time

import numpy as np
import pytest
from support import CPU, OPENCL, Net, assert_close, load, normal, onnxruntime_result, run

import onnxjit
from onnxjit.api.state import state_of
from onnxjit.compiler.families.cpu_module import CpuModule
from onnxjit.compiler.schedule.bytecode import with_bytecode
from onnxjit.compiler.target import host_target
from onnxjit.devices.cpu.backend import Cpu
from onnxjit.plan import records as r
from onnxjit.plan.fences import find_race, with_waits
from onnxjit.runtime.batches import fit
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.resources import Resources, SessionDevice
from onnxjit.runtime.run import Run

WORD, SLOTS, QUEUES = r.External(np.dtype(np.uint64), (1,)), 4, 4
pytestmark = pytest.mark.real_memory


def call(queue, reads, writes, function="0"):
    """Slots are given by number. The slot after the last is the plan's output."""
    regions = [
        r.Region(r.Space.ARENA, r.HOST, slot, 8 * slot, position >= len(reads))
        if slot < SLOTS
        else r.Region(r.Space.EXTERNAL, r.HOST, 0, 0, True)
        for position, slot in enumerate((*reads, *writes))
    ]
    tensors = (WORD,) * len(regions)
    return r.CallTask(
        bindings=tuple(regions),
        queue=queue,
        function=function,
        node=b"",
        inputs=len(reads),
        tensors=tensors,
    )


def random_tasks(seed):
    chance, slots = random.Random(seed), range(SLOTS)
    uses = [([], [slot]) for slot in slots]
    for _ in range(chance.randint(3, 12)):
        picked = chance.sample(slots, chance.randint(1, 3))
        uses.append((picked[1:], picked[:1]))
    uses.append((slots, [SLOTS]))
    return [
        call(chance.randrange(QUEUES), *use, f"{salt} {chance.choice((0, 0, 0, 1, 3))}")
        for salt, use in enumerate(uses)
    ]


class Stirring:
    """A task's function is a salt, and a delay between its reading and its writing."""

    address = entropy = None

    def __init__(self):
        self.threads = set()

    def call(self, task):
        salt, delay = map(int, task.function.split())

        def stir(inputs, outputs):
            self.threads.add(threading.get_ident())
            total = hash((salt, *(x.item() for x in inputs)))
            time.sleep(delay * 1e-4)
            outputs[0][:] = total % (1 << 60)

        return stir


def execute(tasks, queues, callbacks=None):
    segment = r.Segment((), ((r.HOST, 0),), ((8 * SLOTS,),), tuple(tasks), None)
    device = r.DevicePlan(CpuModule(host_target()).finish(), [])
    plan = with_bytecode(r.Plan({}, {"y": 0}, (WORD,), {}, {}, (device,), (segment,)))
    stations = [SessionDevice.on(CPU_BACKEND, queues)]
    executable = Executable(plan, stations, callbacks or Stirring(), 1)
    return executable.run(Run({}), Resources(stations))["y"].item()


CPU_BACKEND = Cpu()


def serially(tasks):
    slots = {}
    for task in tasks:
        *reads, written = (region.home for region in task.regions)
        slots[written] = hash((int(task.function.split()[0]), *map(slots.get, reads))) % (1 << 60)
    return slots[written]


@pytest.mark.parametrize("first", [0, 1000])
def test_random_plans_equal_serial_execution(first):
    for seed in range(first, first + 1000):
        tasks = random_tasks(seed)
        assert execute(with_waits(tasks), QUEUES) == serially(tasks), seed


def test_the_delays_do_expose_missing_waits(monkeypatch):
    monkeypatch.setattr("onnxjit.runtime.batches.find_race", lambda _: None)
    assert any(execute(tasks, QUEUES) != serially(tasks) for tasks in map(random_tasks, range(100)))


def without_each_wait(tasks):
    for position, task in enumerate(tasks):
        for wait in task.waits:
            fewer = dataclasses.replace(task, waits=tuple(set(task.waits) - {wait}))
            yield [*tasks[:position], fewer, *tasks[position + 1 :]]


def test_the_checker_catches_the_removal_of_any_one_wait():
    removed = 0
    for seed in range(3000):
        tasks = with_waits(random_tasks(seed))
        assert find_race(tasks) is None
        assert all(tasks[wait].lane != task.lane for task in tasks for wait in task.waits)
        for broken in without_each_wait(tasks):
            assert find_race(broken), seed
            removed += 1
    assert removed > 10_000


def test_a_single_queue_takes_every_task():
    tasks, callbacks = random_tasks(1), Stirring()
    assert execute(with_waits(tasks), 1, callbacks) == serially(tasks)
    assert callbacks.threads == {threading.get_ident()}


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ([call(2, [], [0])], "names queue 2 of cpu, which has only the queues 0 to 1"),
        ([call(-1, [], [0])], "names queue -1"),
        ([dataclasses.replace(call(1, [], [0]), waits=(0,))], "does not come before"),
        ([call(0, [], [0]), call(1, [0], [1])], "Tasks 0 and 1 of the plan race"),
    ],
)
def test_loading_refuses_a_bad_plan(tasks, words):
    with pytest.raises(onnxjit.Error, match=words):
        execute(tasks, 2)


def branching():
    net = Net()
    y = net.input("x", ["n", 16])
    for block in range(3):
        parts = [
            net.MatMul(
                net.Softmax(net.MatMul(y, normal(16, 16, seed=4 * block + i))), normal(16, 16)
            )
            for i in range(3)
        ]
        y = net.Add(net.Mul(*parts[:2]), parts[2])
    return net.model(y, parts[0])


@pytest.mark.parametrize(
    "providers",
    [
        [(CPU, {"queues": 3})],
        [(OPENCL, {"queues": 4})],
        [(OPENCL, {"queues": 3, "exclude_ops": "Softmax"}), (CPU, {"queues": 2})],
    ],
)
@pytest.mark.parametrize("shares_memory", [True, False])
def test_branches_run_on_different_queues_and_every_wait_is_needed(
    providers, shares_memory, shape_opencl
):
    shape_opencl(shares_memory=shares_memory)
    session = load(model := branching(), providers=providers)
    for n in (3, 200, 1, 40) * 5:
        assert_close(
            run(session, x=normal(n, 16)), onnxruntime_result(model, {"x": normal(n, 16)}), 1e-4
        )
    tasks = session.explain().tasks
    assert len({task.queue for task in tasks if task.engine == "matmul"}) > 1
    copies = {task.queue for task in tasks if task.engine in ("upload", "download")}
    assert copies <= {providers[0][1]["queues"] - 1}
    (segment,), stations = (
        state_of(session).variants.latest.plan.segments,
        state_of(session).variants._devices,
    )
    assert any(task.waits for task in segment.tasks)
    for broken in without_each_wait(segment.tasks):
        with pytest.raises(onnxjit.Error, match="race"):
            fit(broken, stations)
