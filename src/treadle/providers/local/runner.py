"""A model in memory, on mistral.rs. Everything here blocks, so it runs on a thread."""

import atexit
import ctypes
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, ModelError
from treadle.core.usage import Usage
from treadle.lazy import extra
from treadle.providers.local import weights
from treadle.providers.local.prompt import Turn

TURN_TOKENS = 12
"""What a chat template is assumed to add to each turn, at most."""
EXIT_SECONDS = 2
"""How long an exit waits for the token being written. Reading a prompt can take far longer."""

_loading = threading.Lock()
_runners: dict[str, "Runner"] = {}


class GrammarRejected(ModelError):
    """The runtime cannot turn a JSON Schema into a grammar."""


def load(source: str) -> "Runner":
    """The process's one copy of this model, downloaded and loaded if need be."""
    key = os.path.realpath(source)
    if key not in _runners:
        with _loading, _quiet():
            if key not in _runners:
                with extra("local"):
                    import mistralrs  # noqa: F401  Before the download, which is no use without it.
                _runners[key] = Runner(source, weights.fetch(source))
    return _runners[key]


@contextmanager
def _quiet() -> Iterator[None]:
    """The runtime reads RUST_LOG as it starts. Left set, it would silence the programs that tools run."""
    if "RUST_LOG" in os.environ:
        yield
        return
    os.environ["RUST_LOG"] = "off"
    try:
        yield
    finally:
        os.environ.pop("RUST_LOG", None)


@contextmanager
def _interruptible() -> Iterator[None]:
    """The runtime holds the GIL while it loads, so Python cannot hear Ctrl-C. Let the system end the process.

    `signal.signal` works only on the main thread. A notebook or prompt waits, and so keeps its variables.
    """
    if "ipykernel" in sys.modules or hasattr(sys, "ps1") or signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        yield
        return
    handle = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
        ("PyOS_setsig", ctypes.pythonapi)
    )
    handler = handle(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        handle(signal.SIGINT, handler)


def _quick_at_8_bits() -> bool:
    """On x86 without VNNI, the runtime reads a prompt over three times faster with 16-bit weights."""
    with suppress(OSError):
        flags = Path("/proc/cpuinfo").read_text()
        return "avx2" not in flags or "vnni" in flags
    return True


class Runner:
    """Writes one turn at a time."""

    def __init__(self, source: str, folder: Path) -> None:
        import mistralrs

        if weights.size(folder) > weights.GB:
            weights.say(f"Loading {source}. This can take a minute.")
        quantise = _quick_at_8_bits()
        dtype = mistralrs.ModelDType.Auto if quantise else mistralrs.ModelDType.F16
        try:
            # Read first, since the runtime answers a broken one with a Rust backtrace.
            _, tokenizer, _ = (json.loads((folder / name).read_bytes()) for name in weights.SETTINGS)
            with _interruptible():
                self._runner = mistralrs.Runner(
                    which=mistralrs.Which.Plain(model_id=str(folder), dtype=dtype),  # type: ignore[arg-type]
                    in_situ_quant="Q8_0" if quantise else None,
                    token_source="none",
                    prefix_cache_n=4,  # Each entry holds the attention state of a whole conversation.
                )
        except BaseException as error:  # A Rust panic is no Exception.
            raise ConfigError(
                f"Could not load {source}: {_first_line(error)}. "
                "It must be a whole copy of a chat model that mistral.rs supports."
            ) from error
        self.window = self._runner.max_sequence_length() or 4096
        controls = [
            re.escape(each["content"]) for each in tokenizer.get("added_tokens", ()) if each["special"]
        ]
        self._controls = re.compile("|".join(controls) or "(?!)")
        # SmolLM3 would otherwise think at length, and put today's date before the instructions.
        template = folder / "chat_template.jinja"
        overrides = template.is_file() and b"/system_override" in template.read_bytes()
        self._switches = "/no_think /system_override\n" if overrides else ""
        self._lock, self._stop = threading.Lock(), threading.Event()
        atexit.register(self._halt)

    def _halt(self) -> None:
        """A thread that comes back from the runtime while Python shuts down aborts the process."""
        self._stop.set()
        self._lock.acquire(timeout=EXIT_SECONDS)

    def write(
        self,
        turns: Sequence[Turn],
        grammar: dict[str, Any] | None,
        *,
        window: int,
        max_tokens: int,
        sampling: dict[str, Any],
        on_text: Callable[[str], None],
        stop: threading.Event,
    ) -> tuple[str, Usage, bool]:
        """The next turn, its usage, and whether a limit cut it short. `on_text` gets all the text so far."""
        import mistralrs

        messages = [{"role": role, "content": self._inert(text)} for role, text in turns]
        if messages[0]["role"] == "system":
            messages[0]["content"] = self._switches + messages[0]["content"]
        text, usage, cut = "", Usage(), True
        with self._lock, _model_errors():
            self._stop = stop
            if stop.is_set():
                return text, usage, cut
            request = mistralrs.ChatCompletionRequest(
                messages=messages,
                model="default",
                stream=True,
                enable_thinking=False,
                max_tokens=min(max_tokens, self._room(messages, window)),
                grammar=None if grammar is None else json.dumps(grammar),
                grammar_type=None if grammar is None else "json_schema",
                **sampling,
            )
            # Dropping the stream is what stops the runtime, so no name may hold it.
            for chunk in self._runner.send_chat_completion_request(request):  # type: ignore[union-attr]
                if stop.is_set():
                    break
                text += chunk.choices[0].delta.content or ""
                if grammar and text.startswith("{"):
                    # If the runtime cannot tell which token ends a turn, it writes a stray one here.
                    with suppress(ValueError, RecursionError):
                        text = text[: json.JSONDecoder().raw_decode(text)[1]]
                on_text(text)
                cut = chunk.choices[0].finish_reason != "stop"
                if spent := chunk.usage:
                    usage = Usage(input_tokens=spent.prompt_tokens, output_tokens=spent.completion_tokens)
        return text, usage, cut

    def _inert(self, text: str) -> str:
        """Break control tokens with a zero-width space, so that no text can end its turn or start another."""
        return self._controls.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def _room(self, messages: list[dict[str, str]], window: int) -> int:
        """The tokens that the window leaves for the reply."""
        text = "\n".join(message["content"] for message in messages)
        # No tokenizer averages 32 characters a token on real text, so a huge input is refused uncounted.
        if len(text) <= 32 * window:
            used = len(self._runner.tokenize_text(text, False, None)) + TURN_TOKENS * (len(messages) + 1)
            if used < window:
                return window - used
        raise ModelError(f"The request does not fit the window of {window:,} tokens. Shorten it.", "overflow")


@contextmanager
def _model_errors() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except BaseException as error:
        message = f"The local model failed: {_first_line(error)}."
        if "Invalid grammar" in message:
            raise GrammarRejected(message, "bad_request") from error
        if "sequence length is greater" in message:
            raise ModelError(message, "overflow") from error
        # The same request would fail in the same way, and slowly.
        raise ModelError(message, retryable=False) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
