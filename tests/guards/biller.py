"""A Chat Completions server that keeps its own bill, as a provider does."""

import itertools
import json
import random

from tests.providers.server import Answer


class Biller:
    """Calls `calc` for ever. A token is `density` bytes; `faults` is the share of attempts that fail."""

    def __init__(self, price, *, size=20, density=4, width=1, faults=0.0, seed=0):
        self.price, self.size, self.density, self.width, self.faults = price, size, density, width, faults
        self.usd = self.tokens = 0
        self._random, self._numbers = random.Random(seed), itertools.count()

    def __call__(self, seen):
        body = seen.body
        fault = self._random.random() < self.faults and self._random.choice(["refused", "lost"])
        if fault == "refused":
            return Answer({"error": {"message": "busy"}}, 503)
        read = json.dumps([body["messages"], body.get("tools")], ensure_ascii=False, separators=(",", ":"))
        sent = len(read.encode()) // self.density
        said = min(self.size, body.get("max_completion_tokens") or body.get("max_tokens") or self.size)
        self.tokens += sent + said
        self.usd += (sent * self.price.input + said * self.price.output) / 1e6
        if fault == "lost":
            return Answer(status=None, end="drop")
        if body.get("tool_choice") == "none":
            message, finish = {"content": "As far as I got."}, "stop"
        else:
            message, finish = {"tool_calls": list(self._calls(body))}, "tool_calls"
        finish = "length" if said < self.size and finish != "stop" else finish
        choice = {"message": {"role": "assistant", **message}, "finish_reason": finish}
        return Answer({"choices": [choice], "usage": {"prompt_tokens": sent, "completion_tokens": said}})

    def _calls(self, body):
        name = body["tools"][0]["function"]["name"]
        for number in itertools.islice(self._numbers, self.width):
            arguments = {"a": number, "b": 1} if name == "calc" else {"task": f"Part {number}."}
            function = {"name": name, "arguments": json.dumps(arguments)}
            yield {"id": f"c{number}", "type": "function", "function": function}
