import json
import os

import pytest

from lumabri.chat.saved import SavedChats
from lumabri.errors import BadInput

MESSAGES = [{"role": "user", "content": "日本語?"}, {"role": "assistant", "content": "a\r\n\x1b"}]
VERSION_1 = {"format": "lumabri-chat", "version": 1, "model": "m", "messages": MESSAGES}


def test_a_chat_is_saved_privately_in_version_1(tmp_path):
    chats = SavedChats(tmp_path / "chats")
    chats.save("a", "m", [])
    chats.save("a", "m", MESSAGES)
    path = tmp_path / "chats/a.json"
    assert json.loads(path.read_bytes()) == VERSION_1
    assert path.stat().st_mode & 0o777 == 0o600
    assert (chats.names(), chats.load("a")) == (["a"], MESSAGES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_chat_saved_again_by_a_windows_editor(tmp_path, encoding):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(VERSION_1, indent=1), encoding, newline="\r\n")
    assert SavedChats(tmp_path / "chats").load(str(path)) == MESSAGES


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="nested"),
        ("[]", "not a saved chat"),
        (json.dumps(VERSION_1 | {"version": 2}), "upgrade"),
        (json.dumps(VERSION_1 | {"messages": [{"role": "user"}]}), "damaged"),
        (json.dumps(VERSION_1 | {"messages": [{"role": "system", "content": ""}] * 2}), "keep one"),
    ],
)
def test_other_files_are_neither_loaded_nor_overwritten(tmp_path, text, complaint):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(BadInput, match=complaint):
        SavedChats(tmp_path).load("a")
    with pytest.raises(BadInput, match="holds something else"):
        SavedChats(tmp_path).save("a", "m", MESSAGES)
    assert (tmp_path / "a.json").read_text() == text


def test_a_different_conversation_is_kept_under_the_next_free_name(tmp_path):
    chats = SavedChats(tmp_path)
    said = [[{"role": "user", "content": word}] for word in ("one", "two", "three")]
    kept = [chats.save("a", "m", messages) for messages in said]
    assert kept == [None, tmp_path / "a.1.json", tmp_path / "a.2.json"]
    assert [chats.load(name) for name in ("a.1", "a.2", "a")] == said
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_what_another_chat_added_to_the_same_conversation_is_kept(tmp_path):
    chats = SavedChats(tmp_path)
    theirs, ours = ([*MESSAGES, {"role": "user", "content": word}] for word in ("theirs", "ours"))
    chats.save("a", "m", MESSAGES)
    assert chats.save("a", "m", theirs, known=MESSAGES) is None
    assert chats.load(str(chats.save("a", "m", ours, known=MESSAGES))) == theirs


def test_a_huge_file_and_a_pipe_are_refused_without_reading_them_whole(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 40)
    os.mkfifo(tmp_path / "pipe.json")
    with pytest.raises(BadInput, match="is over 128 MiB"):
        SavedChats(tmp_path).load("huge")
    for name in ("huge", "pipe"):
        with pytest.raises(BadInput, match="holds something else"):
            SavedChats(tmp_path).save(name, "m", MESSAGES)
    assert (tmp_path / "huge.json").stat().st_size == 1 << 40
