import os
import re
import select
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from lumabri.errors import BadInput, Unavailable
from lumabri.rpc import tls
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.pins import WrongKey
from lumabri.trust.keys import SecretKey
from lumabri.v1.relay_pb2 import Target
from tests.support.delay import DelayLine
from tests.support.nodes import read
from tests.support.recorder import Recorder


def test_the_handshake_enforces_a_peers_key(nodes):
    tracker, dialer = nodes.tracker(), Dialer(nodes.settings())
    dialer.direct(tracker.tracker, Target(peer_key=tracker.key, service=1), 60).close()
    with pytest.raises(Unavailable, match="certificate from another key"):
        dialer.direct(tracker.tracker, Target(peer_key=SecretKey.generate().public, service=1), 60)


def test_a_certificate_that_names_a_key_must_be_signed_by_it(nodes):
    victim, forger = SecretKey.generate(), SecretKey.generate()

    with pytest.MonkeyPatch.context() as patch:
        sign = tls.x509.CertificateBuilder.sign
        patch.setattr(
            tls.x509.CertificateBuilder, "sign", lambda c, *_: sign(c, forger.private, None)
        )
        credentials = tls.server_credentials(victim.private)
    server = grpc.server(ThreadPoolExecutor(1))
    address = Address("127.0.0.1", server.add_secure_port("127.0.0.1:0", credentials))
    server.start()
    nodes.callback(server.stop, None)
    dialer = Dialer(nodes.settings())
    with pytest.raises(Unavailable, match="not signed by a peer key"):
        dialer.tracker(Invitation(address, victim.public))
    with pytest.raises(Unavailable, match="certificate from another key"):
        dialer.direct(address, Target(peer_key=victim.public, service=1), 60)


def test_a_changed_key_is_refused_until_its_line_is_deleted(nodes, tmp_path, caplog):
    first, impostor = nodes.tracker(), nodes.tracker()
    proxy = nodes.enter_context(Recorder(first.tracker.port))
    home = tmp_path / "chatter"
    nodes.directory(proxy.address, home=home).versions()
    assert (home / "known_hosts").read_text() == f"{proxy.address} {first.key.hex()}\n"
    assert "first visit" in caplog.text

    proxy.target = impostor.tracker.port
    with pytest.raises(WrongKey, match=f"has changed, to {impostor.key.hex()}.*known_hosts"):
        nodes.directory(proxy.address, home=home).versions()
    (home / "known_hosts").write_text("# emptied")
    assert nodes.directory(proxy.address, home=home).versions() == ()


def test_an_invitation_pins_and_replaces_what_was_known(nodes, tmp_path):
    tracker, stale, home = nodes.tracker(), SecretKey.generate().public, tmp_path / "chatter"
    with pytest.raises(WrongKey, match="not the one in the invitation"):
        nodes.directory(Invitation(tracker.tracker, stale).line(), home=home).versions()
    home.mkdir(exist_ok=True)
    (home / "known_hosts").write_text(f"{tracker.tracker} {stale.hex()}\nother:1 {stale.hex()}")
    nodes.directory(Invitation(tracker.tracker, tracker.key).line(), home=home).versions()
    assert (home / "known_hosts").read_text().splitlines() == [
        f"# replaced by an invitation: {tracker.tracker} {stale.hex()}",
        f"other:1 {stale.hex()}",
        f"{tracker.tracker} {tracker.key.hex()}",
    ]


def test_known_hosts_may_be_a_link_but_no_special_file_is_replaced(nodes, tmp_path):
    tracker = nodes.tracker()
    (link := tmp_path / "link").symlink_to(shared := tmp_path / "shared")
    nodes.link(tracker, known_hosts=link)
    assert (link.is_symlink(), tracker.key.hex() in shared.read_text()) == (True, True)
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(BadInput, match="not a plain file"):
        nodes.link(tracker, known_hosts=pipe)
    assert pipe.is_fifo()


def test_pins(nodes, tmp_path):
    tracker, other, pins = nodes.tracker(), SecretKey.generate().public.hex(), tmp_path / "pins"
    peer = nodes.peer(tracker)
    with pytest.raises(WrongKey, match="has no pin"):
        nodes.directory(tracker, require_pin=True).versions()

    pins.write_text(f"{tracker.tracker} {other}\n")
    invitation = Invitation(tracker.tracker, tracker.key).line()
    with pytest.raises(WrongKey, match="not its pin"):
        nodes.directory(invitation, peer_pins=pins).versions()

    lines = f"\ufeff# ours\r\n{tracker.tracker} {other}\r\n\r\n"
    lines += f"{tracker.tracker}\t{tracker.key.hex().upper()} # the new one\r\n"
    pins.write_bytes(lines.encode())
    with pytest.raises(Unavailable, match="has no pin"):
        nodes.connect(nodes.directory(tracker, peer_pins=pins, require_pin=True), peer)

    pins.write_bytes(f"{lines}donor:7301 {peer.key.hex()}".encode())
    link = nodes.connect(nodes.directory(tracker, peer_pins=pins, require_pin=True), peer)
    assert read(link, 3) == b"xxx"


@pytest.mark.parametrize("line", ["origin:7300", "origin:7300 abc", f"{'a' * 64} origin:7300"])
def test_a_bad_pin_names_its_line(nodes, tmp_path, line):
    (tmp_path / "pins").write_text(f"# first\n{line}\n")
    with pytest.raises(BadInput, match="line 2"):
        Dialer(nodes.settings(peer_pins=tmp_path / "pins"))


def test_a_forwarded_port_with_nothing_behind_it_says_to_check_the_server(nodes):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with DelayLine(closed.getsockname()) as line, pytest.raises(Unavailable, match="running"):
            nodes.directory(f"127.0.0.1:{line.port}").versions()


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_reset_just_after_connecting_is_an_outage(nodes, monkeypatch, encrypt):
    listener, dial = socket.create_server(("127.0.0.1", 0)), socket.create_connection
    address = Address(*listener.getsockname())

    def dial_and_be_reset(*arguments):
        connection = dial(*arguments)
        listener.close()  # which resets those that wait to be accepted
        assert select.select([connection], [], [], 60)[0]
        return connection

    monkeypatch.setattr(socket, "create_connection", dial_and_be_reset)
    with pytest.raises(Unavailable, match=str(address)):
        Dialer(nodes.settings(encrypt=encrypt)).tracker(Invitation(address))


def test_there_is_no_fallback_in_either_direction(nodes):
    plain, secure = nodes.tracker(encrypt=False), nodes.tracker()
    peer = nodes.peer(plain, encrypt=False)
    assert read(nodes.connect(nodes.directory(plain, encrypt=False), peer), 3) == b"xxx"
    with pytest.raises(Unavailable, match="does not speak TLS"):
        nodes.directory(plain).versions()
    with pytest.raises(Unavailable, match="LUMABRI_ENCRYPT"):
        nodes.directory(secure, encrypt=False).versions()
    with pytest.raises(BadInput, match="without TLS"):
        nodes.directory(plain, encrypt=False, require_pin=True)


def test_the_cipher_suites_that_the_docs_state(nodes):
    tracker = nodes.tracker()
    proxy = nodes.enter_context(Recorder(tracker.tracker.port))
    target = Target(peer_key=tracker.key, service=1)
    Dialer(nodes.settings()).direct(Address.parse(proxy.address), target, 60).close()
    # RFC 8446, 4.1.3: two headers, a version, 32 random bytes, a session id, and the suite.
    [hello] = (stream for stream in proxy.streams if stream[5:6] == b"\x02")
    after_id = hello[44 + hello[43] :]
    assert after_id[:2].hex() in ("1301", "1302", "1303")  # AES-GCM, or ChaCha20 without AES-NI
    assert re.search(rb"\x00\x33..\x11\xec", after_id, re.DOTALL)  # key_share: X25519MLKEM768

    def negotiated(newest):
        context = ssl.create_default_context(cadata=tls.authority_pem(tracker.key).decode())
        context.verify_flags, context.maximum_version = ssl.VERIFY_DEFAULT, newest
        context.set_alpn_protocols(["h2"])
        connection = socket.create_connection(tracker.tracker)
        with context.wrap_socket(connection, server_hostname=tls.SERVER_NAME) as secured:
            return secured.cipher()[:2]

    cipher, protocol = negotiated(ssl.TLSVersion.TLSv1_3)
    assert (protocol, cipher.startswith("TLS_")) == ("TLSv1.3", True)
    cipher, protocol = negotiated(ssl.TLSVersion.TLSv1_2)
    assert cipher in ("ECDHE-ECDSA-AES128-GCM-SHA256", "ECDHE-ECDSA-AES256-GCM-SHA384")


def test_ipv6(nodes):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 on loopback")
    tracker = nodes.tracker(listen="::1")
    link = nodes.connect(nodes.directory(tracker), nodes.peer(tracker, listen="::1"))
    assert (link.address.host, link.relayed, read(link, 3)) == ("::1", False, b"xxx")
