"""`--memory` and `treadle memory`."""

from tests.cli.kit import call
from treadle import Memory


def test_a_run_and_a_person_share_one_memory(cli):
    cli("memory", "set", "city", "Leeds")
    cli.script(call("list_files"), "The boiler is fine.")
    cli("run", "How is the boiler?", "--memory")
    assert "Leeds" in str(cli.server.requests[0].body)
    assert "The boiler is fine." in cli("memory").stdout


def test_items_are_added_changed_and_forgotten_within_a_scope(cli):
    place = "--memory", cli.home / "m.db", "--scope", "ann"
    id = cli("memory", "add", "The key is under the mat.", *place).stdout.strip()
    cli("memory", "edit", id, "The key is under the pot.", *place)
    assert [hit["text"] for hit in cli.json("memory", "search", "pot", *place)] == [
        "The key is under the pot."
    ]
    cli("memory", "forget", "--item", id, *place[:2], code=1)
    cli("memory", "forget", "--item", id, *place)
    with Memory(cli.home / "m.db", scope="ann", embedder=None) as memory:
        assert memory.items() == []
