"""A model's files: found in a folder or in the Hugging Face cache, or else downloaded."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, ModelError
from treadle.lazy import extra

SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json")
GB = 1e9
MEMORY_PER_BYTE = 2
"""Memory for each byte of weights while they load, as measured on the default model."""


def fetch(source: str) -> Path:
    """The folder that holds the model. Only a model that is not all here yet needs the network."""
    folder = Path(source).expanduser()
    if folder.exists() or source.startswith((".", "~", "/")) or folder.is_absolute():
        _require(folder, source)
    elif cached := _cached(source):
        folder = cached
    else:
        return _download(source)
    _warn_of_memory(source, size(folder))
    return folder


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _amount(count: float) -> str:
    return f"{count / GB:.1f} GB" if count >= GB else f"{count / 1e6:.0f} MB"


def _missing(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    weights = ["model.safetensors"]
    with suppress(OSError, ValueError, KeyError):
        weights = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return [name for name in (*SETTINGS, *weights) if not (folder / name).is_file()]


def _require(folder: Path, source: str) -> None:
    if not folder.is_dir():
        raise ConfigError(f"{source} is not a folder. After 'local:', give a model's folder or its hub id.")
    if missing := _missing(folder):
        raise _unusable(source, ", ".join(missing))


def _unusable(source: str, missing: str) -> ConfigError:
    return ConfigError(f"{source} has no {missing}. Choose a chat model in the safetensors format.")


def _cached(source: str) -> Path | None:
    with extra("local"):
        from huggingface_hub import try_to_load_from_cache
        from huggingface_hub.errors import HFValidationError
    try:
        config = try_to_load_from_cache(source, "config.json")
    except HFValidationError:
        raise ConfigError(f"{source!r} is neither a folder nor a hub id of the form owner/name.") from None
    return Path(config).parent if isinstance(config, str) and not _missing(Path(config).parent) else None


def _download(source: str) -> Path:
    from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache

    try:
        HfApi().model_info(
            source, timeout=30
        )  # Offline this fails at once, where the listing retries noisily.
        files: dict[str, int] = {
            entry.path: getattr(entry, "size", 0)
            for entry in HfApi().list_repo_tree(source)
            if entry.path.endswith((".json", ".safetensors", ".jinja"))
        }
        weights = sum(count for name, count in files.items() if name.endswith(".safetensors"))
        if not weights:
            raise _unusable(source, "safetensors files")
        needed = sum(count for name, count in files.items() if not try_to_load_from_cache(source, name))
        cache = Path(constants.HF_HUB_CACHE)
        _require_disk(source, needed, cache)
        _warn_of_memory(source, weights)
        say(f"Downloading {source} ({_amount(needed)}) to {cache}. This happens once.")
        # One by one, since the hub's own thread pool would keep the process alive after Ctrl-C. Weights come
        # last, so a folder that has them has everything.
        for name in sorted(files, key=lambda name: name.endswith(".safetensors")):
            path = hf_hub_download(source, name, tqdm_class=_progress(name))
    except ConfigError:
        raise
    except Exception as error:
        raise _download_error(source, error) from error
    _require(Path(path).parent, source)
    return Path(path).parent


def _progress(name: str) -> Any:
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Progress(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # The hub would show nothing in a log, where a silent download looks like a hang.
            seconds = 0.2 if sys.stderr.isatty() else 10
            options |= {"desc": name, "disable": not name.endswith(".safetensors"), "mininterval": seconds}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    return Progress


def _download_error(source: str, error: Exception) -> Exception:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return ConfigError(
            f"{source!r} is no folder, and the Hugging Face hub has no such model for you (HTTP {status}). "
            "Check the spelling; a private or gated model needs HF_TOKEN."
        )
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return ModelError(
        f"Could not download {source}: {cause}. Check the connection and try again, "
        "or use a copy that you have with local:<folder>.",
        retryable=False,
        free=True,
    )


def _require_disk(source: str, needed: int, cache: Path) -> None:
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if free < needed:
        raise ConfigError(
            f"{source} needs {_amount(needed)} of disk, and {cache} has {_amount(free)} free. "
            "Make room, or set HF_HOME to a folder on another disk."
        )


def _warn_of_memory(source: str, weights: int) -> None:
    """Only a warning, since swap may carry the load."""
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container's limit, which psutil does not see.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if free < (needed := weights * MEMORY_PER_BYTE):
        say(
            f"Warning: {source} needs about {_amount(needed)} of memory, and {_amount(free)} is free. "
            "Close other programs, or choose a smaller model with local:<hub id>."
        )
