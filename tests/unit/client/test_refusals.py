"""The errors for what a proxy answers, and for certificates that fail verification."""

import re
import shutil
import ssl
import subprocess
import time
from contextlib import suppress
from email.utils import formatdate

import httpx
import pytest

from batchwire import ProtocolError, UnavailableError
from batchwire.streams.retry import asked_pause
from batchwire.transport.certificates import distrust
from batchwire.transport.refusals import own_refusal, with_retry_after
from tests.support import ROOT

SENT = "Sun, 06 Nov 1994 08:49:07 GMT"


def asked(value, error=UnavailableError, **headers):
    return asked_pause(with_retry_after(error("Away."), httpx.Headers({"Retry-After": value, **headers})))


@pytest.mark.parametrize(
    "value", ["30", "Sun, 06 Nov 1994 08:49:37 GMT", "Sunday, 06-Nov-94 08:49:37 GMT", "Sun Nov  6 08:49:37 1994"]
)
def test_retry_after_is_seconds_or_a_date_by_the_senders_clock(value):
    assert asked(value, Date=SENT) == 30
    assert asked(value, ProtocolError, Date=SENT) == 0


def test_a_date_counts_from_now_where_the_answer_has_none():
    assert 500 < asked(formatdate(time.time() + 600, usegmt=True)) <= 600


@pytest.mark.parametrize("value", ["", "-5", "nan", "inf", "soon", SENT, "Sun, 06 Nov 99999999999 08:49:37 GMT"])
def test_a_retry_after_that_is_past_or_makes_no_sense_is_ignored(value):
    assert asked(value) == 0


@pytest.mark.parametrize(
    "body",
    [b'{"code": 404, "message": "No."}', b'{"code": "NotFound", "message": "No."}', b"[]", b"[" * 10**5, b"\xff"],
)
def test_a_gateways_json_is_not_taken_for_the_servers(body):
    assert own_refusal("http://proxy", body) is None


class Certificates:
    """A folder in which openssl runs, and handshakes in memory that check as Python 3.13 does."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, commands):
        commands = commands.replace("rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-256")  # Quicker to make.
        subprocess.run(["sh", "-ec", commands], cwd=self.folder, check=True, capture_output=True)

    def follow(self, message):
        (command,) = re.findall(r"openssl req .*", message)
        self.run(command.replace("SUBJECT", "/CN=batchwire-ca").replace("HOST", "cpu-box"))

    def refusal(self, host="cpu-box"):
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.load_cert_chain(self.folder / "cert.pem", self.folder / "key.pem")
        client = ssl.create_default_context(cafile=self.folder / "ca.pem")
        client.verify_flags |= ssl.VERIFY_X509_STRICT
        down, up = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, server_side=True)
        try:
            for end in ends * 3:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            return distrust(f"https://{host}", error)
        assert ends[0].getpeercert()
        return None


@pytest.fixture
def documented(tmp_path):
    """What the commands in the manual make."""
    if not shutil.which("openssl") or subprocess.check_output(["openssl", "version"]) < b"OpenSSL 3":
        pytest.skip("needs OpenSSL 3")
    (commands,) = re.findall(r"(?s)```sh\n(openssl req .*?)```", (ROOT / "docs/deployment.md").read_text())
    (certificates := Certificates(tmp_path)).run(commands)
    return certificates


def test_the_documented_certificates_pass_for_their_own_name_alone(documented):
    assert documented.refusal() is None
    assert "that it lists as subjectAltName" in documented.refusal("other-box")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("", "lacks keyUsage=keyCertSign"),
        ("-addext keyUsage=digitalSignature", "does not allow it to sign"),
        ("-addext keyUsage=keyCertSign -addext basicConstraints=CA:TRUE", "not marked critical"),
        ("-addext keyUsage=keyCertSign -addext subjectKeyIdentifier=none", "Missing Subject Key Identifier"),
    ],
)
def test_a_fault_of_the_authority_is_named_and_the_advice_mends_it(documented, options, named):
    documented.run(f"openssl req -x509 -key ca.key -subj /CN=batchwire-ca {options} -out ca.pem")
    assert named in documented.refusal()
    documented.follow(documented.refusal())
    assert documented.refusal() is None


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("-addext authorityKeyIdentifier=none", "Missing Authority Key Identifier"),
        ("-addext keyUsage=digitalSignature,keyCertSign", "keyCertSign invalid for non-CA"),
    ],
)
def test_a_fault_of_the_servers_certificate_is_named_and_the_advice_mends_it(documented, options, named):
    issue = "openssl req -x509 -CA ca.pem -CAkey ca.key -key key.pem -subj /CN=cpu-box -out cert.pem"
    documented.run(f"{issue} -addext subjectAltName=DNS:cpu-box -addext basicConstraints=CA:FALSE {options}")
    assert named in documented.refusal()
    documented.follow(documented.refusal())
    assert documented.refusal() is None
