"""The built-in embedder: a sentence-transformers model as ONNX, on the CPU."""

import atexit
import importlib.util
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError
from treadle.lazy import extra
from treadle.runtime.forks import fork_safe_lock

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256

Embedder = Callable[[list[str]], Iterable[Any]]

_models: dict[str, tuple[Any, Any]] = {}
_native = fork_safe_lock()
# A daemon thread that comes back from ONNX Runtime while Python shuts down aborts the process.
atexit.register(_native.acquire, timeout=5)


def installed() -> bool:
    """Whether the `memory` extra is here. Importing it would take far longer than looking for it."""
    return all(map(importlib.util.find_spec, ("onnxruntime", "tokenizers", "numpy", "huggingface_hub")))


def embedder_of(given: str | os.PathLike[str] | Embedder | None) -> Embedder | None:
    """What an `embedder=` argument names."""
    if isinstance(given, str | os.PathLike):
        return Onnx(os.fspath(given))
    if given is not None and not callable(given):
        raise ConfigError("embedder= takes a model's hub id or folder, a function of texts, or None.")
    return given


class Onnx:
    """A hub id or a folder with `tokenizer.json` and `onnx/model.onnx`. It is loaded on first use."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, texts: list[str]) -> list[Any]:
        tokenizer, session = _models.get(self.name) or _load(self.name)
        vectors = []
        for text in texts:  # On a CPU, padding a batch costs more than batching saves.
            with _native:
                tokens = tokenizer.encode(text)
                given = {
                    "input_ids": [tokens.ids],
                    "attention_mask": [tokens.attention_mask],
                    "token_type_ids": [tokens.type_ids],
                }
                states = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
            vectors.append(states[0][0].mean(axis=0))
        return vectors


def _load(name: str) -> tuple[Any, Any]:
    # Both libraries report their use to their makers unless told otherwise before they are imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with _native, extra("memory"):
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer

    vocabulary, weights = _fetch(name, "tokenizer.json"), _fetch(name, "onnx/model.onnx")
    with _native:
        if name not in _models:
            onnxruntime.disable_telemetry_events()
            tokenizer = Tokenizer.from_file(vocabulary)
            tokenizer.no_padding()
            tokenizer.enable_truncation(MAX_TOKENS)
            options = onnxruntime.SessionOptions()
            # Idle threads would otherwise spin, on the cores that the scan of the vectors needs next.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
            _models[name] = tokenizer, session
    return _models[name]


def _fetch(name: str, file: str) -> str:
    if (folder := Path(name).expanduser()).is_dir():
        if not (folder / file).is_file():
            raise ConfigError(f"The embedder's folder {name} has no {file}. Name a model exported as ONNX.")
        return str(folder / file)
    with extra("memory"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    return cached if isinstance(cached, str) else hf_hub_download(name, file)
