"""The memory that one run has to itself, and the services that the interpreter asks of it."""

from __future__ import annotations

from onnxjit.compiler.dtypes import U64
from onnxjit.compiler.language.ir import Value
from onnxjit.devices.cpu import abi
from onnxjit.devices.cpu.abi import Block, Job, Register, Service
from onnxjit.export.library.language import KERNELS, Field, Native, Record, Words, Writer, number
from onnxjit.export.library.memory import MOST_BYTES
from onnxjit.export.library.messages import Error, Sizes, compose
from onnxjit.export.library.options import Options
from onnxjit.export.library.records import NONE, Build, Model, Plan
from onnxjit.export.library.state import area, locked
from onnxjit.export.library.systems import system_of
from onnxjit.export.library.tensors import Tensor, bytes_of, new_tensor, release_tensor
from onnxjit.export.library.workers import start_workers

_PAGE, _HUGE_PAGE = 1 << 12, 2 << 20


class Session(Record):
    model = Field(Model)
    build = Field(Build)
    weights = Field(number)
    threads = Field(number)
    lock = Field(number)
    idle = Field(number)
    """The first of the workspaces that no run has."""
    runs = Field(number)
    key = Field(number)
    """For random operators, the count of the runs that have drawn numbers, and their key."""


class Pages(Record):
    """One of the bytecode's blocks."""

    mapping = Field(number)
    mapped = Field(number)
    start = Field(number)
    room = Field(number)


class Loaded(Record):
    """A plan's registers in one workspace."""

    plan = Field(Plan)
    registers = Field(Words)
    values = Field(Words)
    """The tensor of each external."""
    places = Field(Words)
    """For each external, the caller's tensor that it may be written to."""
    exit = Field(number)
    """How its last attempt has ended."""


class Workspace(Record):
    """It is a job of the interpreter, whose line for the host has these fields."""

    WORDS = Job.OWN

    next = Field(number)
    session = Field(Session)
    plans = Field(Words)
    blocks = Field(Pages)
    feeds = Field(Words)
    """The tensor for each of the model's inputs. The next three are by the position of outputs."""
    targets = Field(Words)
    neighbours = Field(Words)
    """With how many of the run's other tensors a target shares memory."""
    results = Field(Words)
    options = Field(Options)
    current = Field(Loaded)
    """The plan that runs or has run last. It alone knows where the blocks are."""
    latest = Field(number)
    """The position of the plan that has served last."""
    failure = Field(number)
    """The status of a service that has stopped the run."""
    entropy = Field(number)
    entropy_key = Field(number)


def _workspace_bytes(session: Session) -> Value:
    model, build = session.model, session.build
    words = Job.SLOTS + abi.LINE * session.threads + build.plans.count + build.blocks * Pages.WORDS
    return 8 * (words + model.inputs.count + 3 * model.outputs.count)


@Native
def take_workspace(f: Writer, session: Session) -> Workspace:
    """An idle one, a new one, or null."""
    with locked(session), f.when((idle := Workspace(session.idle)).exists):
        session.idle = idle.next
    f.give(idle, idle.exists)
    own = Workspace(system_of(f).map_pages(f, _workspace_bytes(session)))
    f.give(0, own.is_null)
    job, model, build = Words(own.at), session.model, session.build
    job[Job.SERVICES], job[Job.POOL], own.session = area(f, "services"), area(f, "pool"), session
    own.plans = job + (Job.SLOTS + abi.LINE * session.threads)
    own.feeds = own.plans + build.plans.count
    own.targets = own.feeds + model.inputs.count
    own.neighbours = own.targets + model.outputs.count
    own.results = own.neighbours + model.outputs.count
    own.blocks = own.results + model.outputs.count
    return own


def put_back(own: Workspace) -> None:
    with locked(session := own.session):
        own.next, session.idle = session.idle, own


@Native
def _unmap(f: Writer, pages: Pages) -> None:
    with f.when(pages.mapping.ne(0)):
        system_of(f).unmap_pages(f, pages.mapping, pages.mapped)
    pages.mapping = pages.start = pages.room = 0


@Native
def free_workspace(f: Writer, own: Workspace) -> None:
    for index in f.range(0, own.session.build.plans.count):
        _unload(f, own.plans[index])
    for index in f.range(0, own.session.build.blocks):
        _unmap(f, own.blocks[index])
    system_of(f).unmap_pages(f, own.at, _workspace_bytes(own.session))


@Native
def _unload(f: Writer, loaded: Loaded) -> None:
    f.give(0, loaded.is_null)
    for constant in loaded.plan.constants:
        release_tensor(f, loaded.values[constant.external])
    with f.when(loaded.plan.entropy.ne(NONE)):
        release_tensor(f, loaded.values[loaded.plan.entropy])
    f.c("free", loaded)


@Native
def load_plan(f: Writer, own: Workspace, plan: Plan) -> Loaded:
    """Gives a plan registers with this process's addresses. The result is null without memory."""
    count, externals, weights = plan.register_count, plan.externals.count, own.session.weights
    f.give(0, (loaded := Loaded(f.c("calloc", Loaded.WORDS + count + 2 * externals, 8))).is_null)
    r = Words(loaded.end)
    for index in f.range(0, count):
        r[index] = plan.registers[index]
    loaded.plan, loaded.registers = plan, r
    loaded.values, loaded.places = r + count, r + count + externals
    r[Register.CODE], r[Register.THREADS] = plan.instructions, own.session.threads
    r[Register.EFFORT_PER_PIECE] = abi.EFFORT_PER_PIECE
    starts = f.const(0), f.symbol(KERNELS, True), weights, r.at
    for patches, start in zip(
        (plan.wide, plan.kernels, plan.weights, plan.own), starts, strict=True
    ):
        for patch in patches:
            r[patch.register] = start + patch.source
    for patch in plan.math:
        for position, name in enumerate(f.unit.math):
            with f.when(patch.source.eq(position)):
                r[patch.register] = f.imported(name)

    def hold(index: Value, rank: Value, sizes: Words, data: Value) -> None:
        external = plan.externals[index]
        size = bytes_of(f, external.item_bytes, rank, sizes)
        loaded.values[index] = new_tensor(f, external.type, rank, sizes, size, data)
        with f.when(loaded.values[index].eq(0)):
            f.leave(_unload(f, loaded))

    for constant in plan.constants:
        hold(
            constant.external, constant.sizes.count, constant.sizes.items, weights + constant.offset
        )
    with f.when(plan.entropy.ne(NONE)):
        (sizes := f.local(1))[0] = 2
        hold(plan.entropy, f.const(1), sizes, own.place_of("entropy").at)
    return loaded


# The services


def set_up(f: Writer) -> None:
    """An exported plan has no steps, and is never timed."""
    table = area(f, "services")
    table[Service.BIND], table[Service.ALLOCATE], table[Service.RESERVE] = (
        _bind,
        _allocate,
        _reserve,
    )
    table[Service.START_WORKERS], table[Service.PROCEED] = start_workers, _proceed


@Native
def _bind(f: Writer, own: Workspace, register: Value) -> None:
    r = own.current.registers
    index = (asked := r + register)[abi.Tensor.EXTERNAL]
    tensor = Tensor(own.current.values[index])
    r[Register.EXTERNALS + index], asked[abi.Tensor.RANK] = tensor.data, tensor.rank
    for axis in f.range(0, tensor.rank.min(asked[abi.Tensor.ROOM])):
        asked[abi.Tensor.SIZES + axis] = tensor.sizes[axis]


@Native
def _allocate(f: Writer, own: Workspace, register: Value) -> None:
    loaded = own.current
    index = (asked := loaded.registers + register)[abi.Tensor.EXTERNAL]
    shape, external = (
        Sizes(asked[abi.Tensor.ROOM], asked + abi.Tensor.SIZES),
        loaded.plan.externals[index],
    )
    release_tensor(f, loaded.values[index])
    loaded.values[index] = 0
    with (
        f.when((place := Tensor(loaded.places[index])).exists),
        f.when(place.has(external.type, shape)),
    ):
        loaded.values[index] = place.retained()
    with f.when(loaded.values[index].eq(0)):
        size = bytes_of(f, external.item_bytes, *shape)
        loaded.values[index] = new_tensor(f, external.type, *shape, size, 0)
    with f.when((tensor := Tensor(loaded.values[index])).is_null):
        own.failure = compose(
            f, Error.FAIL, "Out of memory: cannot allocate a tensor of shape ", shape, "."
        )
        f.leave(1)
    loaded.registers[Register.EXTERNALS + index] = tensor.data


@Native
def _map_block(f: Writer, pages: Pages, room: Value) -> None:
    """Large blocks ask for huge pages, which spare kernels most TLB misses."""
    unit = (room >= _HUGE_PAGE // 2).select(_HUGE_PAGE, _PAGE)
    pages.room = room + unit - 1 & -unit
    pages.mapped = pages.room + unit - _PAGE
    pages.mapping = system_of(f).map_pages(f, pages.mapped)
    pages.start = pages.mapping + unit - 1 & -unit
    with f.when(pages.mapping.ne(0) & unit.eq(_HUGE_PAGE)):
        system_of(f).prefer_huge_pages(f, pages.start, pages.room)


@Native
def _reserve(f: Writer, own: Workspace, register: Value) -> None:
    """Each move makes a run fault all pages in again, so a block gets room to grow."""
    block = own.current.registers + register
    pages, size = own.blocks[block[Block.NUMBER] - Block.SCRATCH], block[Block.SIZE]
    block[Block.LIMIT] = 0
    with f.when((size.bits(U64) > pages.room.bits(U64)) | pages.mapping.eq(0)):
        with f.when(block[Block.KEEPS].eq(0)):
            _unmap(f, pages)
        larger = Pages(f.local(Pages.WORDS).at)
        for room in (size + size // 2 + 1, size):
            with f.when(larger.mapping.eq(0) & (size.bits(U64) <= MOST_BYTES)):
                _map_block(f, larger, room)
        with f.when(larger.mapping.eq(0)):
            own.failure = compose(f, Error.FAIL, "Out of memory: cannot allocate ", size, " bytes.")
            f.leave(1)
        f.c("memmove", larger.start, pages.start, pages.room)
        _unmap(f, pages)
        f.c("memmove", pages, larger, 8 * Pages.WORDS)
    block[Block.ADDRESS], block[Block.LIMIT] = pages.start, pages.room + 1


@Native
def _proceed(f: Writer, own: Workspace, effort: Value) -> Value:
    f.give(0, own.options.is_null)
    return own.options.place_of("terminate").place().atomic("load")
