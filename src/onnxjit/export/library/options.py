"""Environments and options. All that only tunes ONNX Runtime is accepted, and has no effect."""

from __future__ import annotations

from onnxjit.compiler.dtypes import U64
from onnxjit.compiler.language.ir import Value
from onnxjit.execution.device_configs import CPU_PROVIDER
from onnxjit.export.library.entries import ENTRIES, does_nothing, entry, getter
from onnxjit.export.library.language import (
    Chars,
    Field,
    Int,
    Ints,
    Native,
    Pointer,
    Record,
    Words,
    Writer,
    number,
)
from onnxjit.export.library.messages import Error, Quoted, allocated, refuse

_ONLY_TUNING = """
EnableTelemetryEvents DisableTelemetryEvents SetLanguageProjection UpdateEnvWithCustomLogLevel
SetSessionExecutionMode DisableProfiling EnableMemPattern DisableMemPattern EnableCpuMemArena
DisableCpuMemArena SetSessionLogId SetSessionLogVerbosityLevel SetSessionLogSeverityLevel
SetSessionGraphOptimizationLevel SetInterOpNumThreads AddFreeDimensionOverride
AddFreeDimensionOverrideByName SetDeterministicCompute SetUserLoggingFunction
SetGlobalInterOpNumThreads SetGlobalSpinControl SetGlobalDenormalAsZero
SetGlobalIntraOpThreadAffinity CreateAndRegisterAllocator CreateAndRegisterAllocatorV2
RegisterAllocator UnregisterAllocator SessionOptionsSetEpSelectionPolicy SetEpDynamicOptions
SessionOptionsSetLoadCancellationFlag RunOptionsDisableProfiling
"""
ENTRIES.update(dict.fromkeys(_ONLY_TUNING.split(), does_nothing))

_TAG = "\1tag"


class Entry(Record):
    """A link in a list of configuration entries. Its key and its value follow it."""

    next = Field(number)
    value = Field(Chars)


class Options(Record):
    """The options of a session, of a run or of threads, and an environment."""

    entries = Field(Entry)
    threads = Field(number)
    takes_global_threads = Field(number)
    terminate = Field(number)
    verbosity = Field(number)
    severity = Field(number)


@Native
def look_up(f: Writer, options: Options, key: Chars) -> int:
    """An entry's value, or null."""
    f.give(0, options.is_null)
    at = f.var(options.entries.at)
    with f.loop():
        f.break_if((one := Entry(at.get())).is_null)
        f.give(one.value, f.same_text(one.end, key))
        at.set(one.next)
    return 0


@entry("AddSessionConfigEntry", "AddRunConfigEntry")
def _add_entry(f: Writer, options: Options, key: Chars, value: Chars) -> None:
    """A key that is there already gets the new value."""
    start = f.c("strlen", key) + 1
    new = Entry(allocated(f, f.c("strlen", value) + start + (8 * Entry.WORDS + 1)))
    f.c("strcpy", new.end, key)
    new.value, link = f.c("strcpy", new.end + start, value), f.var(options.place_of("entries").at)
    with f.loop():
        f.break_if((old := Entry(Words(link.get())[0])).is_null)
        with f.when(is_replaced := f.same_text(old.end, key)):
            new.next = old.next
            f.c("free", old)
        f.break_if(is_replaced)
        link.set(old.place_of("next").at)
    Words(link.get())[0] = new


@entry("HasSessionConfigEntry")
def _has_entry(f: Writer, options: Options, key: Chars, out: Ints) -> None:
    out[0] = look_up(f, options, key).ne(0)


@entry("GetSessionConfigEntry")
def _get_entry(f: Writer, options: Options, key: Chars, out: Value, room: Words) -> None:
    value = look_up(f, options, key)
    refuse(value.eq(0), "There is no configuration entry ", Quoted(key), ".")
    given, room[0] = room[0], f.c("strlen", value) + 1
    with f.when(out.ne(0)):
        refuse(given.bits(U64) < room[0].bits(U64), "The entry needs ", room[0], " bytes.")
        f.c("strcpy", out, value)


ENTRIES["GetRunConfigEntry"] = look_up


@entry(
    *("CreateSessionOptions", "CreateRunOptions", "CreateThreadingOptions"),
    "CreatePrepackedWeightsContainer",
)
def _create(f: Writer, out: Words) -> None:
    out[0] = options = Options(allocated(f, 8 * Options.WORDS))
    options.severity = -1


@entry("ReleaseSessionOptions", "ReleaseRunOptions")
def _release(f: Writer, options: Options) -> None:
    with f.loop():
        f.break_if((first := options.entries).is_null)
        options.entries = first.next
        f.c("free", first)
    f.c("free", options)


@entry("CloneSessionOptions")
def _clone(f: Writer, options: Options, out: Words) -> None:
    clone = Options(f.c("memmove", allocated(f, 8 * Options.WORDS), options, 8 * Options.WORDS))
    clone.entries, at = 0, f.var(options.entries.at)
    with f.loop():
        f.break_if((one := Entry(at.get())).is_null)
        with f.when((status := _add_entry(f, clone, one.end, one.value)).ne(0)):
            _release(f, clone)
            f.leave(status)
        at.set(one.next)
    out[0] = clone


def _setter(field: str, *names: str, to: int | None = None) -> None:
    def write(f: Writer, options: Options, given: Int) -> None:
        setattr(options, field, given if to is None else to)

    entry(*names)(write)


_setter("threads", "SetIntraOpNumThreads", "SetGlobalIntraOpNumThreads")
_setter("takes_global_threads", "DisablePerSessionThreads", to=True)
_setter("terminate", "RunOptionsSetTerminate", to=True)
_setter("terminate", "RunOptionsUnsetTerminate", to=False)
_setter("verbosity", "RunOptionsSetRunLogVerbosityLevel")
_setter("severity", "RunOptionsSetRunLogSeverityLevel")
getter("RunOptionsGetRunLogVerbosityLevel", Options, "verbosity", Ints)
getter("RunOptionsGetRunLogSeverityLevel", Options, "severity", Ints)


@entry("RunOptionsSetRunTag")
def _set_tag(f: Writer, options: Options, tag: Chars) -> Value:
    return _add_entry(f, options, _TAG, tag)


@entry("RunOptionsGetRunTag")
def _get_tag(f: Writer, options: Options, out: Words) -> None:
    out[0] = (tag := look_up(f, options, _TAG)).eq(0).select(f.word(""), tag)


def _creator(name: str, ignored: int) -> None:
    """An entry with so many arguments before its last, which gets a handle that holds nothing."""

    def write(f: Writer) -> Value:
        return _create(f, f.argument(ignored))

    entry(name)(write).arity = ignored + 1


_creator("CreateEnv", 2)
_creator("CreateEnvWithCustomLogger", 4)
_creator("CreateEnvWithOptions", 1)
_creator("CreateArenaCfg", 4)
_creator("CreateArenaCfgV2", 3)


@entry("CreateEnvWithGlobalThreadPools")
def _create_env(f: Writer, severity: Int, name: Value, threading: Options, out: Words) -> None:
    f.check(_create(f, out))
    Options(out[0]).threads = threading.threads


@entry("CreateEnvWithCustomLoggerAndGlobalThreadPools")
def _create_env_with_logger(
    f: Writer, log: Value, data: Value, severity: Int, name: Value, threading: Options, out: Words
) -> Value:
    return _create_env(f, severity, name, threading, out)


@entry("GetAvailableProviders")
def _get_providers(f: Writer, out: Words, count: Ints) -> None:
    out[0] = names = Words(allocated(f, 8))
    names[0], count[0] = CPU_PROVIDER, 1


@entry("ReleaseAvailableProviders")
def _release_providers(f: Writer, names: Value) -> None:
    f.c("free", names)


@entry("SessionOptionsAppendExecutionProvider")
def _append_provider(f: Writer, options: Options, name: Chars) -> None:
    refuse(
        ~(f.same_text(name, "CPU") | f.same_text(name, CPU_PROVIDER)),
        *("SessionOptionsAppendExecutionProvider cannot add ", Quoted(name)),
        ". A library from `onnxjit export` runs on the CPU.",
        code=Error.NOT_IMPLEMENTED,
    )


@entry("GetEpDevices")
def _get_devices(f: Writer, environment: Pointer, out: Words, count: Words) -> None:
    """There are none to choose from."""
    out[0], count[0] = environment, 0
