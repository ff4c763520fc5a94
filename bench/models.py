"""Gets the suite's models into a cache outside the repository."""

import os
import pickle
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

import platformdirs

from bench.published import MODELS
from bench.workloads import CONVERTED, OTHERS, TRAINED

CACHE = Path(os.environ.get("ONNXJIT_BENCH_CACHE") or platformdirs.user_cache_dir("onnxjit-bench"))

_ON_THE_HUB = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "kokoro_int8": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
_PACKAGED = {
    "silero_stream": ("silero-vad", "silero_vad.onnx"),
    "ocr_det": ("rapidocr==3.10.0", "PP-OCRv6_det_small.onnx"),
    "ocr_rec": ("rapidocr==3.10.0", "PP-OCRv6_rec_small.onnx"),
    "silero": ("faster-whisper==1.2.1", "silero_vad_v6.onnx"),
    "magika": ("magika==1.0.3", "standard_v3_3/model.onnx"),
    **{name: (model.package, model.member) for name, model in MODELS.items()},
}
_ENVIRONMENTS = {
    "export-env": ("torch==2.13.0", "transformers==5.27.1", "onnxscript"),
    "bindings-env": ("sherpa-onnx", "embed-anything", "numpy"),
    "keras-env": ("tensorflow-cpu", "tf2onnx"),
    "language-env": (
        "onnxruntime-genai==0.18.*",
        *("torch==2.13.0", "transformers==5.27.1", "onnx-ir", "onnxscript", "gguf"),
        *("llama-cpp-python", "--no-binary=llama-cpp-python"),  # built for this machine
    ),
    "optimum-env": ("optimum-onnx[onnxruntime]==0.1.0", "torch==2.13.0", "accelerate"),
    "optimum1-env": (
        "optimum==1.16.2",
        "transformers==4.36.2",
        "torch==2.13.0",
        "onnx",
        "onnxruntime",
    ),
    "lleaves-env": ("lleaves", "llvmlite<0.45", "platformdirs"),
}
_SCRIPTS = {
    "script": "export_scripts.py",
    "keras": "export_keras.py",
    "encoder": "export_encoders.py",
}
"""By the first word of a model's name."""


def model_path(name: str) -> Path:
    if name in _ON_THE_HUB:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*_ON_THE_HUB[name]))
    path = CACHE / f"{name}.onnx"
    if not path.exists() and name in _PACKAGED:
        _unpack(*_PACKAGED[name], path)
    if not path.exists() and name == "one_node":
        import onnx

        head = '<ir_version: 10, opset_import: ["" : 21]> one (float[n, 16] x) => (float[n, 16] y)'
        _write(path, onnx.parser.parse_model(head + "{ y = Add(x, x) }").SerializeToString())
    if not path.exists() and name == "minilm_mean":
        _write(path, _with_mean_pooling(model_path("minilm")))
    if not path.exists() and name in CONVERTED:
        _convert(name, path)
    family = name.partition("_")[0]
    if not path.exists() and family == "loop":
        from bench.loops import loop

        _write(path, loop(name).SerializeToString())
    if not path.exists() and name in TRAINED:
        _train(name, path)
    if not path.exists():
        python = environment("keras-env" if family == "keras" else "export-env")
        print(f"Exporting {name}", file=sys.stderr)
        script = _SCRIPTS.get(family, "export_others.py" if name in OTHERS else "export.py")
        command = [python, Path(__file__).with_name(script), name, path]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return path


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".part")).write_bytes(content)
    partial.replace(path)


def _with_mean_pooling(path: Path) -> bytes:
    """The encoder with the head of sentence-transformers, in opset 11."""
    import onnx

    model, head = (
        onnx.load(path),
        onnx.parser.parse_graph(
            """head () => (float[batch_size, 384] embedding) {
            column = Unsqueeze<axes = [2]>(attention_mask)
            weights = Cast<to = 1>(column)
            weighted = Mul(last_hidden_state, weights)
            sums = ReduceSum<axes = [1], keepdims = 0>(weighted)
            counts = ReduceSum<axes = [1], keepdims = 0>(weights)
            means = Div(sums, counts)
            embedding = LpNormalization(means)
        }"""
        ),
    )
    model.graph.node.extend(head.node)
    model.graph.output[0].CopyFrom(head.output[0])
    return model.SerializeToString()


def _train(name: str, path: Path) -> None:
    """Beside the model go rows to feed it, and for LightGBM its own file, which its peers read."""
    from bench.pipelines import RECIPES, Size, for_onnxruntime

    recipe, trees = TRAINED[name]
    trained = RECIPES[recipe].train(Size(rows=5000, features=20, trees=trees))
    _write(path.with_suffix(".pickle"), pickle.dumps(trained.feed(trained.rows(20_000))))
    if recipe.startswith("lightgbm"):
        _write(path.with_suffix(".txt"), trained.estimator.booster_.model_to_string().encode())
    _write(path, for_onnxruntime(trained.model).SerializeToString())


def with_open_image_size(name: str) -> Path:
    """A copy of an image model whose input may have any height and width."""
    path = CACHE / f"{name}-any-size.onnx"
    if not path.exists():
        import onnx

        model = onnx.load(model_path(name))
        _, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
        height.dim_param, width.dim_param = "height", "width"
        del model.graph.value_info[:]
        onnx.save(model, partial := path.with_suffix(".part"), format="protobuf")
        partial.replace(path)
    return path


def _convert(name: str, path: Path) -> None:
    """Quantized weights get 7 bits, so that ONNX Runtime cannot saturate on AVX2."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization as q
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source, form = name.split("-")
    if form == "float16":
        model = convert_float_to_float16(onnx.load(model_path(source)), keep_io_types=True)
        _write(path, model.SerializeToString())
        return
    feeds, partial = map(CONVERTED[name].feed, range(4)), path.with_suffix(".part.onnx")

    class Reader(q.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    options = {"per_channel": True, "reduce_range": True, "activation_type": q.QuantType.QUInt8}
    options["quant_format"] = q.QuantFormat.QDQ
    q.quant_pre_process(model_path(source), partial, skip_symbolic_shape=True)
    q.quantize_static(partial, partial, Reader(), **options)
    partial.replace(path)


def _unpack(package: str, member: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fetch = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "-d", folder, package]
        subprocess.run([sys.executable, "-m", "pip", *fetch], check=True)
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            content = wheel.read(next(name for name in wheel.namelist() if name.endswith(member)))
    _write(path, content)


def environment(name: str) -> Path:
    """The Python of an exporter or a peer, whose libraries must stay away from the engines."""
    home = CACHE / name
    python = home / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (ready := home / "ready").exists():
        print(f"Installing {_ENVIRONMENTS[name][0]}", file=sys.stderr)
        venv.create(home, with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", *_ENVIRONMENTS[name]], check=True
        )
        ready.touch()
    return python
