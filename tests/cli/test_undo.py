"""`treadle diff` and `treadle undo`."""

import os
import shutil
import subprocess

import pytest

from tests.cli.kit import Terminal, call, sh, suggested, until
from tests.teams.kit import plan
from treadle.cli.undo import store as stores
from treadle.cli.undo.git import CheckpointError
from treadle.cli.undo.restore import restore
from treadle.cli.undo.store import Edit, Store


def state(folder):
    """Each entry's mode, and its bytes or target."""
    return {
        os.fsencode(path.relative_to(folder)): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


def test_undo_restores_bytes_modes_and_links_and_can_be_undone(cli):
    cli.write(".gitattributes", "* text=auto eol=lf ident\n")
    cli.write("dos.txt", b"$Id: x $\r\ncaf\xe9\r\n")
    cli.write("secret", "key").chmod(0o600)
    cli.write("run.sh", "echo").chmod(0o750)
    cli.write("tree/deep/a b\n.bin", bytes(range(256)))
    cli.write(os.fsdecode(b"caf\xe9"), "odd")
    cli.write("a.txt", "one\n")
    (cli.folder / "link").symlink_to("a.txt")
    (cli.folder / "empty").mkdir()
    cli.git("init", "-q")
    cli.git("add", "a.txt")
    cli.git("commit", "-qm", "First")
    before = state(cli.folder)
    cli.script(
        call("edit_file", path="a.txt", old="one", new="two"),
        sh("rm -r secret tree caf*; echo x >tree; chmod 640 run.sh; ln -sfn run.sh link; echo >>dos.txt"),
        sh("mkdir -p new/deeper; touch new/deeper/file empty/file"),
        "Done.",
    )
    with Terminal(cli, "run", "go", "--id", "r", "--yes") as terminal:
        terminal.expect("Changed 10 files:\n  modified a.txt  +1 -1")
        terminal.expect("run.sh  750 to 640")
        assert terminal.wait() == 0
    after = state(cli.folder)
    assert (
        "-one\n+two\n" in (patch := cli("diff", "r", errors="replace").stdout) and "GIT binary patch" in patch
    )
    assert "a.txt" not in cli("diff", "r", "--step", 3).stdout

    undone = cli("undo", "r")
    assert state(cli.folder) == before  # With all of .git.
    assert "nothing to undo" in cli("undo", "r").stderr and cli("diff", "r").stdout == ""
    cli(*suggested(undone))
    assert state(cli.folder) == after


def test_the_users_changes_are_kept_unless_they_say_so_and_the_model_is_told(cli):
    cli.script(sh("echo 1 >a; echo 1 >b"), sh("echo 2 >a; echo 2 >c"), "Done.")
    run = cli.json("run", "go", "--id", "r", "--yes", "--journal", "runs.db")
    assert run["changed"] == [{"path": name, "change": "added"} for name in "abc"]
    cli.env["TREADLE_JOURNAL"] = "runs.db"
    cli.write("c", "mine")
    cli.write("notes", "mine")
    assert "no step 9" in cli("undo", "r", "--step", 9, code=2).stderr
    assert suggested(cli("undo", "r", "--step", 2, code=1)) == ["undo", "r", "--step", "2", "--force"]
    assert [(cli.folder / name).read_text() for name in "abc"] == ["1\n", "1\n", "mine"]

    with Terminal(cli, "undo", "r", "--step", 2) as terminal:
        terminal.answer("Overwrite these changes too?", "y\r")
        assert terminal.wait() == 0
    assert not (cli.folder / "c").exists()
    cli.script("Noted.")
    cli("resume", "r", "--say", "Look again.")
    cli("resume", "r", "--say", "And again.")
    assert str(cli.sent).count("undid your changes to these files: c (now gone)") == 1

    cli("undo", "r", "--redo")
    assert (cli.folder / "c").read_text() == (cli.folder / "notes").read_text() == "mine"


def test_a_change_of_the_users_between_two_steps_is_theirs(cli):
    cli.script(sh("echo 1 >a"), "One.")
    cli("run", "go", "--id", "r", "--yes")
    cli.write("a", "mine\n")
    cli.script(sh("echo 2 >>a"), "Two.")
    cli("resume", "r", "--say", "More.")
    cli("undo", "r", code=1)
    cli("undo", "r", "--step", 3)
    assert (cli.folder / "a").read_text() == "mine\n"


def test_undo_covers_a_command_that_was_killed_with_its_run(cli):
    for name in "abc":
        cli.write(name, "old")
    cli.script(sh("rm a; echo new >b; touch begun; sleep 600"))
    process = cli.start("run", "go", "--id", "r", "--yes")
    until((cli.folder / "begun").exists)
    assert "still at work" in cli("undo", "r", code=2).stderr
    process.kill()
    process.communicate()
    [died] = until(lambda: [*cli.home.rglob("*.died")])
    until(lambda: cli.write("c", "mine").stat().st_ctime_ns > died.stat().st_ctime_ns)
    assert "Left as they are: c" in cli("undo", "r", code=1).stderr
    assert {path.name: path.read_text() for path in cli.folder.iterdir()} == {
        "a": "old",
        "b": "old",
        "c": "mine",
    }


def test_the_items_of_a_plan_are_covered_and_the_latest_run_needs_no_id(cli):
    assert "No run was started" in cli("undo", code=2).stderr
    cli.script(plan("a: Write."), sh("touch made"), "Written.", "Done.")
    assert cli.json("run", "go", "--id", "r", "--plan", "--yes")["changed"] == [
        {"path": "made", "change": "added"}
    ]
    assert "Run r is the latest" in cli("undo").stderr
    assert not [*cli.folder.iterdir()]


class Folder:
    def __init__(self, path):
        self.path, self.store = path, Store(path)

    def run(self, command):
        subprocess.run(command, shell=True, cwd=self.path, check=True, capture_output=True)

    def edits(self, command):
        with self.store.git.locked():
            before = self.store.take()
            self.run(command)
            return self.store.compare(before, self.store.take())

    def changed(self, command):
        return [edit.path for edit in self.edits(command)[0]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    (tmp_path / "top/project").mkdir(parents=True)
    return Folder(tmp_path / "top/project")


def test_a_file_that_was_ignored_or_large_is_never_taken_for_new(folder, monkeypatch):
    monkeypatch.setattr(stores, "MAX_FILE_BYTES", 100)
    folder.run("mkdir build; touch .env build/out; seq 99 >large; printf '.env\\nbuild/\\n' >.gitignore")
    edits, missed = folder.edits("rm .gitignore; echo x >>.env; echo >large")
    assert ([edit.path for edit in edits], missed) == ([".gitignore"], ["large"])
    assert folder.changed("echo .env >.gitignore") == [".gitignore"]


def test_a_file_whose_own_rule_goes_is_not_taken_for_new_but_one_in_an_empty_folder_is(folder):
    folder.run("mkdir env app; echo '*' >env/.gitignore; touch env/python; sleep 0.02")
    assert folder.changed("rm env/.gitignore") == []
    assert folder.changed("touch app/.gitignore app/main.py") == ["app/.gitignore", "app/main.py"]


@pytest.mark.parametrize("top", [".", ".."])
def test_a_file_that_is_ignored_but_tracked_is_covered(folder, top):
    folder.run(
        f"git init -q {top}; echo dist >.gitignore; mkdir dist; touch dist/a dist/b; git add -f dist/a"
    )
    assert folder.changed("echo x | tee dist/a dist/b") == ["dist/a"]
    assert folder.changed("rm dist/a") == folder.changed("touch dist/a") == ["dist/a"]
    folder.run("rm dist/a")
    assert folder.changed("echo x >>dist/b; git add -f dist/b") == []


def test_a_run_names_the_ignored_files_that_it_wrote_or_deleted(cli):
    cli.write(".gitignore", ".env\nbuild/\n")
    cli.write("build/out", "")
    cli.script(call("write_file", path=".env", content=""), sh("rm -r build"), "Done.")
    assert "undo does not cover: .env, build/" in cli("run", "go", "--yes").stderr


def test_a_file_comes_back_in_place_of_empty_folders(folder):
    folder.run("echo one >a; touch -d 2020-01-01 a")
    assert folder.changed("echo two >a; touch -d 2020-01-01 a") == ["a"]  # Only its ctime tells.
    [edit], _ = folder.edits("rm a; mkdir -p a/b/c")
    with folder.store.git.locked():
        restore(folder.store, [Edit("a", None, edit.old)])
    assert (folder.path / "a").read_text() == "two\n"


def test_the_rules_of_the_repository_above_apply_and_repositories_below_are_covered(folder):
    folder.run("git init -q ..; printf '*.log\\n/project/out\\n/src\\n' >../.gitignore; git init -q inner")
    assert folder.changed("touch a.log out src inner/file") == ["inner/file", "src"]
    assert folder.changed("git init -q inner/deeper; touch inner/deeper/file") == ["inner/deeper/file"]
    assert folder.changed("rm -rf inner") == ["inner/deeper/file", "inner/file"]
    folder.run("echo '*' >../.gitignore")
    assert folder.changed("touch new") == ["new"]


def test_a_chmod_in_the_same_second_and_a_folder_that_became_a_link_are_seen(folder):
    folder.run("mkdir sub; touch sub/a; touch -d 2020-01-01 sub/a")
    assert folder.changed("chmod 600 sub/a") == ["sub/a"]
    edits, _ = folder.edits("mv sub ../outside; ln -s ../outside sub")
    assert [edit.path for edit in edits] == ["sub", "sub/a"]
    with folder.store.git.locked():
        made, [problem] = restore(folder.store, [Edit("sub/a", edits[1].old, None)])
    assert not made and "now a link" in problem and (folder.path / "../outside/a").exists()


@pytest.mark.parametrize("name", ["state", "index"])
def test_a_store_whose_file_a_power_cut_emptied_mends_itself(folder, name):
    folder.edits("touch a b; chmod 600 a")
    (folder.store.path / name).write_bytes(b"")
    [edit], _ = folder.edits("rm a")
    assert edit.old.startswith("100600")


def test_more_files_than_a_pack_takes_are_all_kept(folder, monkeypatch):
    monkeypatch.setattr("treadle.cli.undo.store.FILES_A_PACK", 2)
    assert folder.changed("touch a b c d e") == ["a", "b", "c", "d", "e"]


def test_a_folder_that_is_too_large_or_a_missing_git_is_said(folder, monkeypatch):
    monkeypatch.setattr(stores, "MAX_NEW_FILES", 2)
    with pytest.raises(CheckpointError, match=r"List the bulk in \.gitignore"):
        folder.edits("touch a b c")
    monkeypatch.setattr(shutil, "which", lambda *words, **options: None)
    with pytest.raises(CheckpointError, match="git is not installed"):
        folder.edits(":")


def test_a_run_goes_on_where_no_checkpoint_can_be_kept(cli):
    cli.write("../home/.local/share/treadle/checkpoints", "not a folder")
    cli.script(sh("touch made"), "Done.")
    assert "Undo does not cover step 1" in cli("run", "go", "--yes").stderr
    assert (cli.folder / "made").exists()
