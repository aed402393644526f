"""Run the app in the working folder. Alice is registered, and Carol's node stops whenever the server asks."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from deploy import Deployment

folder, key = Path.cwd(), ec.generate_private_key(ec.SECP384R1())
Path("key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
Path("key.pub").write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))

link_key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
name, day = x509.Name.from_rfc4514_string("CN=loopback"), timedelta(days=1)
certificate = (
    x509.CertificateBuilder(name, name, link_key.public_key(), 1, now - day, now + day)
    .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
    .sign(link_key, hashes.SHA256())
)
tls = folder / "link.pem", folder / "link.key"
tls[0].write_bytes(certificate.public_bytes(Encoding.PEM))
tls[1].write_bytes(link_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))

with ThreadPoolExecutor(1) as pool, Deployment(folder / "home", tls) as deployment:
    deployment.start_link()
    deployment.flwr("supernode", "register", "key.pub", "--name", "alice")
    deployment.start_node("not-what-was-registered", 0, "--auth-supernode-private-key", folder / "key")
    deployment.start_node("bob", 1)
    running = pool.submit(deployment.flwr, "run", "app", "--stream", "--run-config", f"run='{folder}'")
    while not wait([running], timeout=0.2).done:
        for name, process in deployment.processes.items():
            if process.poll() is not None:
                print((deployment.home / f"{name}.log").read_text(), flush=True)
                os._exit(1)  # the app would wait for ever, and the caller ends the process group
        asked = Path("nodes").read_text() if Path("nodes").exists() else ""
        if asked == "3" and "carol" not in deployment.processes:
            deployment.start_node("carol", 2)
        if asked == "2" and "carol" in deployment.processes:
            deployment.stop("carol")
    running.result()
