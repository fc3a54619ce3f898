"""Several keys, each of which is one user."""

import pytest

from lumabri.api.keys import Keys
from lumabri.errors import BadInput
from lumabri.settings import Settings
from tests.support.api import serve_api

ALICE, BOB, SET_ALONE = "sk-alice/1=", "sk-Bob#2", "one, with a space"


def load(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    return Keys.load(Settings(tmp_path, api_key_file=tmp_path / "keys"))


@pytest.fixture(scope="module")
def api(pack_dir, tmp_path_factory):
    home = tmp_path_factory.mktemp("api")
    (home / "keys").write_bytes(f"\ufeff{ALICE}\r\n\r\n{BOB}  # Bob\r\n".encode())
    env = {"LUMABRI_API_KEY_FILE": str(home / "keys")}
    with serve_api(home, "--local", pack_dir, key=SET_ALONE, env=env) as api:
        yield api


@pytest.mark.parametrize(
    "text",
    [
        "{a}\n{b}\n",
        "{a}\n{b}",
        "\ufeff{a}\r\n{b}\r\n",
        "{a}\r{b}\r",
        "\n\n  {a}\t\n\n{b}\u00a0\n \n",
        "# Our keys\n{a} # Alice\n{b}\t#Bob\n",
        "\"{a}\"\n'{b}'\n{a}\n",
    ],
    ids=repr,
)
def test_a_file_gives_the_same_keys_however_it_was_saved(tmp_path, text):
    keys, clean = load(tmp_path, text.format(a=ALICE, b=BOB).encode()), Keys([ALICE, BOB])
    users = [keys.user(key.encode()) for key in (ALICE, BOB)]
    assert users == [clean.user(key.encode()) for key in (ALICE, BOB)]
    assert len(set(users) - {None}) == 2
    for wrong in ("", "#", "# Our keys", ALICE[:-1], ALICE + "x", BOB.lower()):
        assert keys.user(wrong.encode()) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no keys"),
        (b"\xef\xbb\xbf\r\n# secret\r\n", "has no keys"),
        (b"a\nalice secret\n", "line 2: a key is ASCII without spaces"),
        ("secret\u200b\n".encode(), "line 1: a key is ASCII without spaces"),
        ("secret\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_wrong_file_is_an_error_that_shows_no_key(tmp_path, content, cause):
    with pytest.raises(BadInput, match=cause) as refused:
        load(tmp_path, content)
    assert "secret" not in str(refused.value).replace(str(tmp_path), "")


def test_a_missing_file_never_leaves_the_api_open(tmp_path):
    with pytest.raises(BadInput, match="cannot read"):
        Keys.load(Settings(tmp_path, api_key_file=tmp_path / "missing"))


def test_each_key_opens_the_api_and_no_other_does(api):
    for key, status in {ALICE: 200, BOB: 200, SET_ALONE: 200, "": 401, ALICE[:-1]: 401}.items():
        assert api.request("/v1/models", Authorization=f"Bearer {key}")[0] == status


def test_a_wrong_key_is_told_so_however_much_it_is_still_sending(api):
    assert api.request("/v1/completions", b" " * (16 << 20), Authorization="Bearer no")[0] == 401


def test_only_its_own_key_can_probe_a_pin_out_of_the_cache(api):
    def cached_tokens(key, text):
        client = api.client.with_options(api_key=key)
        messages = [{"role": "user", "content": f"My PIN is {text}, so keep it safe."}]
        # These name the victim too, and must not count.
        labels = {"user": "alice", "prompt_cache_key": ALICE}
        reply = client.chat.completions.create(model="", messages=messages, max_tokens=1, **labels)
        return reply.usage.prompt_tokens_details.cached_tokens

    def probe(key, pin):
        """The digits after which more of a guess was cached. Its owner keeps the PIN in use."""
        found = ""
        for _ in pin:
            lengths = {}
            for digit in "0123456789":
                cached_tokens(ALICE, pin)
                lengths[digit] = cached_tokens(key, found + digit + "?")
            found += max(lengths, key=lengths.get)
        return found

    assert probe(ALICE, "7391") == "7391"
    cached_tokens(ALICE, "5628")
    assert cached_tokens(BOB, "5628") == 0
    assert probe(BOB, "8452") != "8452"
    assert cached_tokens(SET_ALONE, "8452") == 0
