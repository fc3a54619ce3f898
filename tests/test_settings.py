from pathlib import Path

import pytest

from lumabri.errors import BadInput
from lumabri.settings import Settings

CLEAN = "tracker=origin:7300\nverify=5\nspread=1\n"


def load(home, config, environment=(), **flags):
    (home / "config").write_bytes(config if isinstance(config, bytes) else config.encode())
    return Settings.load({"LUMABRI_HOME": str(home), **dict(environment)}, **flags)


def test_flags_win_over_variables_and_variables_over_the_file(tmp_path):
    variables = {"LUMABRI_VERIFY": "7", "LUMABRI_TRACKER": "variable", "LUMABRI_SPREAD": ""}
    settings = load(tmp_path, CLEAN, variables, tracker="flag", verify=None)
    assert (settings.tracker, settings.verify, settings.spread) == ("flag", 7, True)


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# mine\n\n Tracker = origin:7300  # the attic\n\tVERIFY=5\nspread=Yes",
        "tracker=\"origin:7300\"\nverify='5'\nspread=1",
        CLEAN + "verify=5\nmodel=\n",
    ],
)
def test_a_file_as_people_type_it(tmp_path, typed):
    assert load(tmp_path, typed) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("config", "environment", "message"),
    [
        ("traker=x", {}, "line 1: write name=value, with one of: .*tracker"),
        ("verify=1\nverify=2", {}, "line 2: verify is set twice"),
        ("verify=nan", {}, "verify in .*config is 'nan'; use a number from 0 to 100"),
        (CLEAN.encode("utf-16"), {}, "save it as UTF-8"),
        ("", {"LUMABRI_THREADS": "1.5"}, "LUMABRI_THREADS is '1.5'; use a whole number"),
        ("", {"LUMABRI_ENCRYPT": "maybe"}, "use 1 or 0"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, config, environment, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, config, environment)


def test_secrets_are_not_shown(tmp_path):
    assert "hunter2" not in repr(load(tmp_path, "token=hunter2\napi_key=hunter2\ntracker=hunter2"))


def test_a_tilde_is_expanded_as_a_shell_would(tmp_path):
    settings = load(tmp_path, "cache=~/mirrors\ncas=~nobody-here/index")
    assert settings.cache == Path.home() / "mirrors"
    assert settings.cas == Path.cwd() / "~nobody-here/index"


@pytest.mark.parametrize(
    ("line", "token"),
    [
        ('token="s3cret #42"', "s3cret #42"),
        ("token = 's3cret #42'\t# it's \"mine\"", "s3cret #42"),
        ('token="s3cret" # not "this"', "s3cret"),
        ("token=#s3cret#42 # mine", "#s3cret#42"),
        ("token= # none", None),
    ],
)
def test_a_comment_begins_after_a_space_and_outside_quotes(tmp_path, line, token):
    assert load(tmp_path, line).token == token


def test_overrides_are_read_as_variables_are(tmp_path):
    given = {"allow_codegen_skew": "0", "spread": False, "cache": "/x", "threads": 2, "model": ""}
    expected = Settings(tmp_path, cache=Path("/x"), threads=2)
    assert load(tmp_path, "spread=1\nmodel=tiny", **given) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"verify": -5}, "verify is '-5'; use a number"), ({"treads": 2}, "no setting treads")],
)
def test_a_bad_override_is_named(tmp_path, overrides, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, "", **overrides)


def test_a_config_with_a_setting_that_is_gone_still_opens(tmp_path, caplog):
    (tmp_path / "config").write_text("role_listen=127.0.0.1\nthreads=3\n")
    assert Settings.load({}, home=tmp_path).threads == 3
    assert "role_listen is ignored; use listen" in caplog.text
