"""Converts each real model in each way, and prints how onnxjit's results compare."""

import argparse
import logging
import multiprocessing
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime

import onnxjit
from bench.method import heading, row
from bench.models import CACHE
from converted.conversions import CONVERSIONS, DoesNotApply, Subject, convert
from converted.engines import Outputs, run_onnxruntime
from converted.isolation import StepFailed, isolated
from converted.subjects import MODELS, subject
from converted.verdict import Outcome, Verdict, check
from onnxjit.api.providers import provider_for

FOLDER = CACHE.absolute() / "converted" / onnxruntime.__version__


def _check(model: Subject, source: Outputs, name: str, folder: Path, providers: list) -> Verdict:
    step = "its tool"
    try:
        path, step = isolated(convert, model, name, folder), "its runtime"
        theirs = isolated(run_onnxruntime, path, model.feeds)
    except DoesNotApply:
        return Verdict(Outcome.DOES_NOT_APPLY)
    except StepFailed as error:
        return Verdict(Outcome.ORT_FAILS, detail=f"{step}: {error}")
    held_to = source if CONVERSIONS[name].rounds else None
    try:
        return isolated(check, path, model.feeds, theirs, held_to, providers)
    except StepFailed as error:
        return Verdict(Outcome.FAILED, detail=str(error))


def _cell(verdict: Verdict) -> str:
    shown = {Outcome.PASSED: "", Outcome.DOES_NOT_APPLY: "–"}.get(verdict.outcome, verdict.outcome)
    return f"{shown} {verdict.figure}".strip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m converted", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--conversions", nargs="+", choices=CONVERSIONS, default=list(CONVERSIONS))
    parser.add_argument("--device", default="cpu", help="such as opencl:0")
    arguments = parser.parse_args()
    providers = [provider_for(onnxjit.devices.get(arguments.device))]
    os.environ["ONNXJIT_CACHE"] = "off"
    logging.disable(logging.INFO)  # importing the quantizers turns it on for every library
    multiprocessing.set_forkserver_preload(["converted.verdict", "onnxjit.execution.compiling"])
    verdicts = {}
    for model in arguments.models:
        loaded = subject(model)
        source = run_onnxruntime(loaded.path, loaded.feeds)
        (FOLDER / model).mkdir(parents=True, exist_ok=True)
        np.savez(FOLDER / model / "inputs.npz", **loaded.feeds[0])
        for name in arguments.conversions:
            verdicts[model, name] = x = _check(loaded, source, name, FOLDER / model, providers)
            print(f"{model}, {name}: {x.outcome}. {x.detail[:400]}", file=sys.stderr, flush=True)
    title = "The distance from ONNX Runtime, or with ×, the error over ONNX Runtime's error"
    heading(title, "Conversion", *arguments.models)
    for name in arguments.conversions:
        row(name, *(_cell(verdicts[model, name]) for model in arguments.models))
    print()
    for (model, name), verdict in verdicts.items():
        if verdict.outcome not in (Outcome.PASSED, Outcome.DOES_NOT_APPLY):
            print(f"- {model}, {name}: {verdict.outcome}. {verdict.detail[:400]}")
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    print("\n" + ", ".join(f"{outcome}: {counts[outcome]}" for outcome in Outcome))
    print(f"The converted files and their inputs are in {FOLDER}.")
    passed = {name for (_, name), x in verdicts.items() if x.outcome is Outcome.PASSED}
    broken = {name for (_, name), x in verdicts.items() if x.outcome is Outcome.ORT_FAILS} - passed
    if broken:
        print(f"No model was checked for: {', '.join(sorted(broken))}.")
    sys.exit(Outcome.FAILED in counts or bool(broken) or not passed)


if __name__ == "__main__":
    main()
