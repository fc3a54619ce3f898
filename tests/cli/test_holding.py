import click
import pytest
from click.testing import CliRunner

from lumabri.cli import expert_node
from lumabri.cli.shared.holding import holding_options
from lumabri.peer.compute.budget import HoldOptions


def parse(*flags):
    seen = []
    command = click.command("serve")(holding_options(lambda holding: seen.append(holding)))
    result = CliRunner().invoke(command, flags)
    return seen[0] if seen else result.output


def test_flags_become_a_holding():
    assert not parse()
    assert parse("--hold", "Auto", "--cache", "4") == HoldOptions("auto", 4)
    assert parse("--hold", "12", "--layers", "7, 0,2-4", "--stride", "2:0") == HoldOptions(
        12, None, (0, 2, 3, 4, 7), (2, 0)
    )


@pytest.mark.parametrize(
    "flag",
    [
        *("--hold=0", "--hold=-1", "--hold=all", "--hold=", "--cache=0"),
        *("--layers=", "--layers=1,,2", "--layers=4-2", "--layers=0-999999999"),
        *("--stride=2", "--stride=2:2", "--stride=0:0"),
    ],
)
def test_a_bad_value_is_refused_with_its_flag(flag):
    assert f"Invalid value for '{flag.partition('=')[0]}'" in parse(flag)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "needs a swarm"), (["--tracker=localhost", "--advertise=localhost:2"], "too low a port")],
)
def test_expert_node_refuses_before_it_dials(flags, cause):
    assert cause in str(CliRunner().invoke(expert_node.command, flags).exception)
