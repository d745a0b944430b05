import os
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, as a newcomer would: with no key and no setting of treadle's."""
    usual = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TREADLE_") and not name.endswith(("_API_KEY", "_BASE_URL"))
    }

    def python(*arguments):
        own = {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", "XDG_DATA_HOME": str(tmp_path / "data")}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=usual | own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )

    return python
