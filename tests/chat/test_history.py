from prompt_toolkit.history import FileHistory

from lumabri.chat.history import RecentHistory

ENTRIES = ["one", "two\n+lines\n\n# and more", "日本語"]


def test_it_recalls_what_prompt_toolkit_would_but_only_from_the_end_of_a_huge_file(tmp_path):
    path = tmp_path / "history"
    for entry in ENTRIES:
        FileHistory(path).store_string(entry)
    assert RecentHistory(path).load_history_strings() == ENTRIES[::-1]

    with path.open("ab") as file:
        file.truncate(1 << 40)
    RecentHistory(path).store_string("latest")
    assert RecentHistory(path).load_history_strings() == ["latest"]


def test_a_history_that_others_could_read_becomes_its_owner_s_alone(tmp_path):
    path = tmp_path / "history"
    path.touch()
    path.chmod(0o644)
    RecentHistory(path)
    assert path.stat().st_mode & 0o777 == 0o600
