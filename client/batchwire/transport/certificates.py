"""The advice for a server's certificate that fails verification, by OpenSSL's code for the reason."""

import ssl

_STRICT = "Python 3.13 and later check certificates strictly, as VERIFY_X509_STRICT does."
_AUTHORITY = (
    "Make the authority's certificate again with the same key and subject, and use the new file. Those that it has "
    "signed stay good. With the SUBJECT from `openssl x509 -in ca.pem -noout -subject -nameopt compat`, run: "
    "openssl req -x509 -key ca.key -subj SUBJECT -days 3650 "
    "-addext keyUsage=critical,keyCertSign -out ca.pem"
)
_SERVER = (
    "Issue the server's certificate again: openssl req -x509 -CA ca.pem -CAkey ca.key -key key.pem -subj /CN=HOST "
    "-days 825 -addext subjectAltName=DNS:HOST -addext basicConstraints=critical,CA:FALSE -out cert.pem"
)
_BOTH = f"If the authority's is at fault: {_AUTHORITY}\nOtherwise: {_SERVER}"

_ADVICE = {
    (9, 10): "Check this machine's clock, and renew the certificate if that is right.",
    (62, 64): "No ca= mends that. Use a name or an address that it lists as subjectAltName, or issue it for this one.",
    (32, 79): f"The authority's certificate does not allow it to sign others. {_AUTHORITY}",
    (92,): f"The authority's certificate lacks keyUsage=keyCertSign. {_STRICT} {_AUTHORITY}",
    (81, 86, 89): f"{_STRICT} {_AUTHORITY}",
    (80, 82, 85, 87, 88): f"{_STRICT} {_SERVER}",
    (78, 83, 84, 90, 91, 93): f"{_STRICT} {_BOTH}",
    (94,): f"{_STRICT} Make the key again on a named curve, such as P-256, and issue its certificate again.",
    (66, 67, 68): "Issue it and its authority's again, with keys of 2048 bits or more and SHA-256.",
}
_UNKNOWN_AUTHORITY = "Pass ca=, or set BATCHWIRE_CA, to the file of the authority that signed it."


def distrust(url: str, error: ssl.SSLCertVerificationError) -> str:
    """What is wrong with the certificate, and what mends it."""
    advice = next((text for codes, text in _ADVICE.items() if error.verify_code in codes), _UNKNOWN_AUTHORITY)
    return f"The certificate of {url} is not trusted: {error.verify_message.rstrip('.')}. {advice}"
