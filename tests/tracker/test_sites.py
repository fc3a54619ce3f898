from lumabri.rpc.address import Address
from lumabri.tracker import service
from lumabri.tracker.holdings import Offer, Service
from lumabri.trust.keys import SecretKey
from tests.support.nodes import holding, register

OFFER = Offer(ports={Service.MAINTAINER: 1}, files=(holding(),))


def sites(nodes, monkeypatch, tracker, *hosts):
    """The site that a client sees for a peer that registers from each of the hosts."""
    link, keys = nodes.link(tracker), [SecretKey.generate() for _ in hosts]
    for port, (key, host) in enumerate(zip(keys, hosts, strict=True)):
        monkeypatch.setattr(service, "caller", lambda _, at=Address(host, port): at)  # noqa: B008
        assert register(link, key, OFFER).accepted
    listed = {peer.key: peer.sites[0][1] for peer in nodes.directory(tracker).peers("tiny")}
    return [listed[key.public] for key in keys]


def test_peers_share_a_site_only_if_they_share_an_address(nodes, monkeypatch, long_leases):
    households = [
        ("192.0.2.1", "192.0.2.1"),
        ("192.0.2.2",),
        ("2001:db8:0:1::1", "2001:db8:0:1::2"),
        ("2001:db8:0:2::1",),
        ("127.0.0.1", "127.0.0.1", "127.0.0.2", "::1"),
    ]
    hosts = [host for household in households for host in household]
    found = iter(sites(nodes, monkeypatch, nodes.tracker(), *hosts))
    tags = [{next(found) for _ in household} for household in households]
    assert [len(each) for each in tags] == [1] * len(households)
    assert len(set.union(*tags)) == len(households)


def test_a_site_outlasts_a_restart_and_needs_the_trackers_secret(
    nodes, monkeypatch, long_leases, tmp_path
):
    def site_at(home):
        with nodes.tracker(home=tmp_path / home) as tracker:
            return sites(nodes, monkeypatch, tracker, "192.0.2.1")

    assert site_at("one") == site_at("one") != site_at("another")
