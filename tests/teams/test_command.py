from tests.cli.conftest import cli  # noqa: F401
from tests.cli.kit import suggested
from tests.teams.kit import plan


def test_a_planned_run_resumes_in_the_middle_without_the_flag(cli):  # noqa: F811
    cli.script(plan("a: Count.", "b: Double it. < a"), "Three.", "I only counted.")
    stopped = cli("run", "Twice how many?", "--plan", "--steps", 2, code=3)
    assert "[x] 1. Count." in stopped.stderr and "[x] 2." not in stopped.stderr

    cli.script("Six.", "It is six.")
    done = cli(*suggested(stopped))
    assert "[x] 2. Double it." in done.stderr
    assert (done.stdout, len(cli.server.requests)) == ("It is six.\n", 2)
    assert "Three." in str(cli.server.requests[0].body["messages"])
