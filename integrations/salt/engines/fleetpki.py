"""Does for the fleetpki frontend beside this master what only a part of the master can do.

`fleetpki setup salt` installs this file, and replaces any change to it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import multiprocessing
import os
import socket
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable, TypedDict

import salt.client
import salt.key
import salt.loader
import salt.master
import salt.utils.event

if TYPE_CHECKING:
    __opts__: dict[str, object]

log = logging.getLogger(__name__)

MODULE_DIR = Path(__file__).parent.parent
MODULES = ("engines/fleetpki.py", "runners/manage.py", "wheel/key.py")

# These are in seconds.
REDIAL = 0.2
HEARTBEAT = 5
# Twice Salt's default timeout, since a minion may first have to sign in after a change of the session key.
PING_TIME = 10
# The reactor starts beside this engine, and misses what is fired before it listens.
REACTOR_START = 5


class Decision(TypedDict):
    id: str
    act: str
    revision: int


class Order(TypedDict, total=False):
    number: int
    do: str
    ids: list[str]
    decisions: list[Decision]


def __virtual__() -> bool | tuple[bool, str]:
    # A syndic reads the master's config too.
    return __opts__.get("__role") == "master" or (False, "it runs only in a master")


def start() -> None:
    """Serve the frontend, whenever there is one, for as long as the master lives."""
    engine = Engine(dict(__opts__))
    while master_lives():
        # The frontend says what is wrong with its socket, and the master serves without it.
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as link:
            link.settimeout(HEARTBEAT)
            link.connect(str(engine.cachedir / "fleetpki.sock"))
            engine.serve(link)
        time.sleep(REDIAL)


def master_lives() -> bool:
    """An engine can outlive a master that was killed, and its session key is then nobody's."""
    master = multiprocessing.parent_process()
    return master is not None and master.pid == os.getppid()


class Engine:
    def __init__(self, opts: dict[str, object]) -> None:
        self.opts = opts
        self.cachedir = Path(str(opts["cachedir"]))
        self.started = time.monotonic()
        self.sending = threading.Lock()
        self.announcing = threading.Lock()
        self.announced: set[tuple[int, str]] = set()
        self.greeting = {"call": "engine", "digest": "", "error": ""}
        try:
            texts = b"".join((MODULE_DIR / module).read_bytes() for module in MODULES)
            self.greeting["digest"] = hashlib.sha256(texts).hexdigest()
            for load, name in ((salt.loader.wheels, "key.accept"), (salt.loader.runner, "manage.down")):
                function = load(opts).get(name)
                if function is None:
                    raise ImportError(f"Salt cannot load {name}")
                if Path(function.__code__.co_filename).parent.parent != MODULE_DIR:
                    raise ImportError(f"Salt takes {name} from {function.__code__.co_filename}")
        except Exception as error:
            log.error("A part of the fleetpki extension is not in use: %s", error)
            self.greeting["error"] = str(error)

    def serve(self, link: socket.socket) -> None:
        """Carry out orders until the frontend hangs up."""
        self.send(link, self.greeting)
        log.info("Connected to the fleetpki frontend")
        unread = b""
        while master_lives():
            try:
                received = link.recv(1 << 16)
            except socket.timeout:
                self.send(link, {})
                continue
            if not received or not master_lives():
                return
            *lines, unread = (unread + received).split(b"\n")
            for line in lines:
                # No order waits for another.
                threading.Thread(target=self.obey, args=(link, json.loads(line)), daemon=True).start()

    def send(self, link: socket.socket, message: object) -> None:
        with self.sending:
            link.sendall(json.dumps(message).encode() + b"\n")

    def obey(self, link: socket.socket, order: Order) -> None:
        actions: dict[str, Callable[[], list[str] | None]] = {
            "rotate": self.rotate,
            "ping": lambda: self.ping(order["ids"]),
            "announce": lambda: self.announce(order["decisions"]),
        }
        answer: dict[str, object] = {"number": order["number"]}
        try:
            answer["alive"] = actions[order["do"]]()
        except Exception as error:
            log.exception("The fleetpki engine could not %s", order["do"])
            answer["error"] = f"{type(error).__name__}: {error}"
        # The frontend takes a missing answer for a failure.
        with contextlib.suppress(OSError):
            self.send(link, answer)

    def rotate(self) -> None:
        """Act on the dropfile now, as the master would within its loop_interval."""
        # Only the master's own round can pass a cluster's new key to its peers.
        if self.opts.get("cluster_id"):
            return
        if "aes" not in salt.master.SMaster.secrets:
            raise RuntimeError("the master does not share its session key with engines")
        dropfile, taken = self.cachedir / ".dfn", self.cachedir / ".dfn-taken"
        with self.bus() as bus:
            # Whoever takes the file rotates, so that happens once.
            try:
                dropfile.rename(taken)
            except FileNotFoundError:
                return
            try:
                salt.master.SMaster.rotate_secrets(self.opts, bus)
            except Exception:
                taken.rename(dropfile)
                raise
        taken.unlink(missing_ok=True)

    def ping(self, ids: list[str]) -> list[str]:
        """Return those that answer test.ping in time."""
        with salt.client.LocalClient(mopts=self.opts) as client:
            job = client.pub(ids, "test.ping", tgt_type="list", timeout=PING_TIME, listen=True)
            if not job:
                raise RuntimeError("the master did not take the job")
            # A minion whose key this master lacks is sent nothing.
            asked = set(ids) & set(job["minions"])
            silent = set(asked)
            prefix = f"salt/job/{job['jid']}/ret/"
            deadline = time.monotonic() + PING_TIME
            while silent and (left := deadline - time.monotonic()) > 0:
                if event := client.event.get_event(wait=left, tag=prefix, match_type="startswith", full=True):
                    silent.discard(event["tag"][len(prefix) :])
        return sorted(asked - silent)

    def announce(self, decisions: list[Decision]) -> None:
        """Fire salt/key, as this release of Salt words it."""
        time.sleep(max(0, self.started + REACTOR_START - time.monotonic()))
        words = {"accept": "accepted", "reject": "rejected"} if hasattr(salt.key.Key, "DIR_MAP") else {}
        with self.announcing, self.bus() as bus:
            # The frontend repeats an order whose answer it did not get.
            self.announced &= {(decision["revision"], decision["id"]) for decision in decisions}
            for decision in decisions:
                if (mark := (decision["revision"], decision["id"])) in self.announced:
                    continue
                data = {"result": True, "act": words.get(decision["act"], decision["act"]), "id": decision["id"]}
                if not bus.fire_event(data, "salt/key"):
                    raise RuntimeError("the master's event bus took no event")
                self.announced.add(mark)

    def bus(self) -> salt.utils.event.SaltEvent:
        return salt.utils.event.get_master_event(self.opts, self.opts["sock_dir"], listen=False)
