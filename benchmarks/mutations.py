"""Break each invariant of docs/architecture.md in a copy of the source, and check that a test fails.

python benchmarks/mutations.py [NUMBER ...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENGINE = ["tests/loop/test_invariants.py", "tests/durable", "tests/guards", "tests/teams"]

# The invariant, what goes wrong, the file, its text and the text in its place, and the tests to run.
MUTATIONS = [
    (1, "A resume forgets which calls had started", "core/state.py",
     "each.unknown, each.deferred = each.started, False", "each.deferred = False", ENGINE),
    (2, "Results join in another order", "core/state.py",
     "extend(reversed(results))", "extend(results)", ENGINE),
    (2, "A limit leaves calls without a result", "engine/review.py",
     "cut_short(state.open_calls,", "cut_short(state.open_calls[1:],", ENGINE),
    (3, "A request is sent before it is stored", "engine/attempt.py",
     "await scope.log.commit()", "pass", ENGINE),
    (3, "A tool starts before its start is stored", "engine/act.py",
     "await scope.log.commit()\n        scope.clock", "scope.clock", ENGINE),
    (3, "A tool starts before its start is synced", "engine/log.py", "{CallStarted, Ended}", "{Ended}",
     ["tests/journals", "-k", "sync"]),
    (4, "A stream shows what is not stored", "engine/log.py",
     "await lease.append(batch, status, durable=_durable(batch))\n            self._announce(batch)",
     "self._announce(batch)\n            await lease.append(batch, status, durable=_durable(batch))", ENGINE),
    (5, "An open attempt takes nothing from a ledger", "engine/ledgers.py",
     "usage := asked.usage", "usage := _NOTHING", ENGINE),
    (5, "An attempt that a crash cut off is free", "core/inputs.py",
     "lost.reserved, path", "None, path", ENGINE),
    (6, "Compaction changes the conversation", "core/view.py",
     "shown[position] = replace(self.messages", "messages[position] = replace(self.messages", ENGINE),
    (7, "A former owner may write", "journals/leases.py", "if not tables.renew(self.epoch, self._seconds):",
     "if False:", ["tests/journals/test_leases.py", "tests/journals/test_contract.py"]),
    (8, "An outcome is read from a result's words", "core/messages.py", "return _OUTCOMES.get(self.cause) or",
     "return 'partial' if self.text.startswith('[Partial') else _OUTCOMES.get(self.cause) or", ENGINE),
]  # fmt: skip


def first_failure(file, old, new, tests):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "src/treadle", Path(folder, "treadle")) / file
        if (source := path.read_text()).count(old) != 1:
            sys.exit(f"{file} does not have {old!r} exactly once. Update this script.")
        path.write_text(source.replace(old, new))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rf", *tests]
        env = os.environ | {"PYTHONPATH": folder}
        lines = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True).stdout.splitlines()
    return next((line.split()[1] for line in lines if line.startswith("FAILED")), None)


if __name__ == "__main__":
    unnoticed = 0
    for number, fault, *mutation in MUTATIONS:
        if not sys.argv[1:] or str(number) in sys.argv[1:]:
            unnoticed += not (test := first_failure(*mutation))
            print(f"{number}. {fault}: {test or 'NO TEST FAILS'}", flush=True)
    sys.exit(bool(unnoticed))
