"""Ed25519 keys, for operators and for peers. A public key is its 32 bytes."""

import os
import re
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import BadInput
from lumabri.settings import read_lines, typed_path

KEY_BYTES = 32
ANYONE = "anyone"  # what a setting that lists keys may say instead


class SecretKey:
    """A key that signs. Its file holds the seed and then the public key, in hex."""

    def __init__(self, private: Ed25519PrivateKey) -> None:
        self.private = private
        self.public = private.public_key().public_bytes_raw()

    @classmethod
    def generate(cls) -> "SecretKey":
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def load(cls, path: Path) -> "SecretKey":
        text = "".join(line for _, line in read_lines(path))
        if not re.fullmatch(r"[0-9a-fA-F]{128}", text):
            raise BadInput(
                f"{path} is not a secret key, which has 128 hex digits; "
                "give the .key file that `lumabri key` wrote"
            )
        raw = bytes.fromhex(text)
        key = cls(Ed25519PrivateKey.from_private_bytes(raw[:KEY_BYTES]))
        if key.public != raw[KEY_BYTES:]:
            raise BadInput(f"the two halves of the key in {path} do not match; restore the file")
        return key

    @classmethod
    def load_or_create(cls, path: Path) -> "SecretKey":
        """Processes that race to create the key all end up with the same one."""
        with disk_errors(path), suppress(FileExistsError):
            if not path.exists():
                cls.generate().save(path)
        return cls.load(path)

    def save(self, path: Path) -> None:
        """Raises `FileExistsError` rather than overwrite a key."""
        text = (self.private.private_bytes_raw() + self.public).hex() + "\n"
        write_whole(path, text.encode(), mode=0o600, overwrite=False)

    def sign(self, purpose: str, message: bytes) -> bytes:
        """Sign `message` so that the signature is good for no other `purpose`."""
        return self.private.sign(_prefix(purpose) + message)


def is_signed(public: bytes, purpose: str, message: bytes, signature: bytes) -> bool:
    """Any argument may come from a stranger."""
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, _prefix(purpose) + message)
    except (InvalidSignature, ValueError):
        return False
    return True


def parse_public(text: str, origin: str) -> bytes:
    """`origin` says where the text was found. The error omits the text, which may be a secret."""
    if re.fullmatch(r"[0-9a-fA-F]{128}", text):
        raise BadInput(f"{origin} holds a secret key; give the public one, from the .pub file")
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise BadInput(f"{origin} is not a public key; write its 64 hex digits")
    return bytes.fromhex(text)


def read_publics(spec: str, origin: str) -> list[bytes]:
    """Keys separated by commas, or a file of keys. `origin` names the flag or the variable."""
    path = typed_path(spec)
    if re.fullmatch(r"[0-9a-fA-F,\s]*", spec) and not os.path.isfile(path):  # noqa: PTH113
        words = enumerate(_words(spec), start=1)
        return [parse_public(word, f"key {number} of {origin}") for number, word in words]
    return read_public_file(path)


def read_public_file(path: Path) -> list[bytes]:
    return [
        parse_public(word, f"{path}, line {number}")
        for number, line in read_lines(path)
        for word in _words(line)
    ]


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _prefix(purpose: str) -> bytes:
    return f"lumabri.v1 {purpose}\0".encode()
