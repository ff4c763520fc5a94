"""`Run`: tries the model's plans until one's guards hold, and hands out its outputs."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I32
from onnxjit.compiler.language.ir import Value
from onnxjit.devices.cpu.abi import Block, Exit, Job
from onnxjit.export.library import feeds
from onnxjit.export.library.entries import entry
from onnxjit.export.library.language import Chars, Native, Words, Writer
from onnxjit.export.library.messages import (
    Error,
    Message,
    Quoted,
    Sizes,
    compose,
    no_memory,
    refuse,
    say,
)
from onnxjit.export.library.options import Options
from onnxjit.export.library.records import NONE, Failure, Plan
from onnxjit.export.library.systems import system_of
from onnxjit.export.library.tensors import Tensor, copy_of, release_tensor, type_name
from onnxjit.export.library.workspaces import (
    Loaded,
    Session,
    Workspace,
    load_plan,
    put_back,
    take_workspace,
)
from onnxjit.runtime.host import TOO_LARGE
from onnxjit.stopping import STOPPED

_UNFIT = Exit.GUARD - Exit.KINDS
"""The exit of a plan that is for other inputs, and so has not been started."""

_CURE = (
    " Nothing can be compiled here. Give such a feed to `onnxjit export`, with --shape or --feed."
)


def _failed_a_guard(exit: Value) -> Value:
    return ((exit + Exit.KINDS) % Exit.KINDS).eq(Exit.GUARD)


@Native
def _takes(f: Writer, own: Workspace, plan: Plan) -> Value:
    """Whether the plan is for these inputs, their values, and the states that they share."""
    for index, external in plan.inputs.numbered():
        f.give(False, own.feeds[index].eq(0).ne(external.eq(NONE)))
    for fixed in plan.fixed:
        fed = Tensor(own.feeds[fixed.port])
        f.give(False, ~fed.has(fed.type, Sizes(fixed.sizes.count, fixed.sizes.items)))
        f.give(False, f.c("memcmp", fed.data, fixed.content, fed.size, result=I32).ne(0))
    return feeds.count_in_place(f, own, plan.shared).eq(plan.shared.count)


@Native
def _attempt(f: Writer, own: Workspace, position: Value) -> Value:
    """Gives an `Exit`. After `END`, the plan still holds its tensors."""
    session = own.session
    plan = session.build.plans[position]
    f.give(_UNFIT, _takes(f, own, plan).eq(0))
    with f.when(own.plans[position].eq(0)):
        own.plans[position] = load_plan(f, own, plan)
    with f.when((loaded := Loaded(own.plans[position])).is_null):
        own.failure = no_memory(f)
        f.leave(Exit.STOPPED)
    with f.when(own.current.at.ne(loaded.at)):  # another plan may have moved the memory
        own.current, Words(own.at)[Job.REGISTERS] = loaded, loaded.registers
        for block in plan.blocks:
            loaded.registers[block + Block.LIMIT] = 0
    for index, external in plan.inputs.numbered():
        with f.when(external.ne(NONE)):
            loaded.values[external] = own.feeds[index]
    for index, output in plan.outputs.numbered():
        with f.when(output.is_own.ne(0)):
            loaded.places[output.external] = (
                own.neighbours[index].eq(0).select(own.targets[index], 0)
            )
    with f.when(plan.entropy.ne(NONE)):  # forked processes must draw different numbers
        own.entropy = session.place_of("runs").place().atomic("add", 1)
        own.entropy_key = session.key + (system_of(f).process(f) << 32)
    loaded.exit = f.call("onnxjit_interpret", own.at, 0)
    with f.when(loaded.exit.ne(Exit.END)):
        _drop_tensors(f, loaded)
    return loaded.exit


@Native
def _drop_tensors(f: Writer, loaded: Loaded) -> None:
    for index in loaded.plan.made:
        release_tensor(f, loaded.values[index])
        loaded.values[index] = 0


@Native
def _explain(f: Writer, status: Message, loaded: Loaded) -> Message:
    """Adds what the exporter has written for the plan's exit."""

    def tell(failure: Failure) -> None:
        for piece in failure.pieces:
            say(status, piece.text)
            with f.when(piece.register.ne(NONE)):
                say(status, loaded.registers[piece.register])
        f.leave(status.at)

    for failure in loaded.plan.exits:
        with f.when(failure.cause.eq(loaded.exit)):
            tell(failure)
    for failure in loaded.plan.faults:
        with f.when(loaded.exit.eq(Exit.FAULT) & loaded.registers[failure.cause].ne(0)):
            tell(failure)
    return status


@Native
def _with_feed(f: Writer, status: Message, own: Workspace) -> Message:
    joint = f.var(f.word(" The feed has "))
    for index, port in own.session.model.inputs.numbered():
        with f.when((fed := Tensor(own.feeds[index])).exists):
            say(status, Chars(joint.get()), Quoted(port.name), " ", fed.shape)
            joint.set(f.word(", "))
    return say(status, Chars(joint.get().eq(f.word(", ")).select(f.word("."), f.word(""))))


@Native
def _error_for(f: Writer, own: Workspace, exit: Value) -> Value:
    """The status of a run that a plan has ended for another cause than a guard."""
    f.check(own.failure)
    refuse(exit.eq(Exit.STOPPED), STOPPED, code=Error.FAIL)
    refuse(exit.eq(Exit.TOO_LARGE), TOO_LARGE, code=Error.FAIL)
    return _with_feed(f, _explain(f, compose(f, Error.INVALID_ARGUMENT), own.current), own)


@Native
def _interpret(f: Writer, own: Workspace) -> Message:
    """A plan may fail late, at a size that depends on data, so the last to serve goes first.

    If no plan serves, the most general one says why.
    """
    model, plans, latest = own.session.model, own.session.build.plans, own.latest
    is_first = plans[latest].shared.count.eq(feeds.count_in_place(f, own, model.states))
    first_exit, blamed = f.var(_UNFIT), f.var(0)
    with f.when(is_first):
        first_exit.set(_attempt(f, own, latest))
        f.give(0, first_exit.get().eq(Exit.END))
        with f.when(~_failed_a_guard(first_exit.get())):
            f.leave(_error_for(f, own, first_exit.get()))
    for position, plan in plans.numbered():
        exit = f.var(first_exit.get())
        with f.when(~is_first | position.ne(latest)):
            exit.set(_attempt(f, own, position))
        with f.when(exit.get().eq(Exit.END)):
            own.latest = position
            f.leave(0)
        with f.when(~_failed_a_guard(exit.get())):
            f.leave(_error_for(f, own, exit.get()))
        with f.when(exit.get().ne(_UNFIT) & blamed.get().eq(0) & plan.shared.count.eq(0)):
            blamed.set(own.plans[position])
    status = compose(f, Error.INVALID_ARGUMENT, "No exported plan takes this feed. ")
    with f.when(blamed.get().ne(0)):
        _explain(f, status, blamed.get())
    with f.otherwise():
        say(status, model.compiled_in)
    return say(Message(_with_feed(f, status, own)), _CURE)


@Native
def _collect(f: Writer, own: Workspace, names: Words, tensors: Words, count: Value) -> None:
    """Takes each output that is asked for, or a copy where it is an input or a constant."""
    ports, loaded = own.session.model.outputs, own.current
    for at in f.range(0, count):
        index = feeds.position_of(f, ports, names[at], at)
        output = loaded.plan.outputs[index]
        result = Tensor(loaded.values[output.external])
        with (
            f.when((target := Tensor(tensors[at])).exists),
            f.when(~target.has(result.type, result.shape)),
        ):
            found = type_name(result.type), " ", result.shape, ", but the tensor given for it is "
            given = type_name(target.type), " ", target.shape, "."
            named = "Output ", Quoted(ports[index].name), " is "
            f.leave(compose(f, Error.INVALID_ARGUMENT, *named, *found, *given).at)
        with f.when(own.results[index].eq(0)):
            with f.when(output.is_own.ne(0)):
                own.results[index] = result.retained()
            with f.otherwise():
                own.results[index] = copy_of(f, result)
                f.give(no_memory(f), own.results[index].eq(0))


@Native
def _deliver(f: Writer, own: Workspace, names: Words, tensors: Words, count: Value) -> Value:
    """No target is copied to before all results are safe, since it may be an input too."""
    ports, status = own.session.model.outputs, _collect(f, own, names, tensors, count)
    for at in f.range(0, status.eq(0).select(count, 0)):
        result = Tensor(own.results[feeds.position_of(f, ports, names[at], at)])
        with f.when((target := Tensor(tensors[at])).is_null):
            tensors[at] = result.retained()
        with f.otherwise(), f.when(target.data.ne(result.data)):
            f.c("memmove", target.data, result.data, result.size)
    for index in f.range(0, ports.count):
        release_tensor(f, own.results[index])
        own.results[index] = 0
    _drop_tensors(f, own.current)
    return status


@entry("Run")
def run(
    f: Writer,
    session: Session,
    options: Value,
    input_names: Value,
    inputs: Value,
    input_count: Value,
    output_names: Value,
    output_count: Value,
    outputs: Value,
) -> Value:
    with f.when(options.ne(0)):
        refuse(Options(options).terminate.ne(0), STOPPED, code=Error.FAIL)
    f.give(no_memory(f), (own := Workspace(take_workspace(f, session))).is_null)
    own.options, own.failure, wanted = options, 0, (output_names, outputs, output_count)
    status = f.var(feeds.take_inputs(f, own, input_names, inputs, input_count))
    for step, arguments in ((feeds.take_outputs, wanted), (_interpret, ()), (_deliver, wanted)):
        with f.when(status.get().eq(0)):
            status.set(step(f, own, *arguments))
    put_back(own)
    return status.get()
