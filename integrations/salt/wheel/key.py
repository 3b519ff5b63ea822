"""Salt's key functions, answered by the fleetpki frontend beside this master.

A change is a request to the authority, which decides by its policy. One that is not carried out
raises an error. `fleetpki setup salt` installs this file, and replaces any change to it.
"""

from __future__ import annotations

import fnmatch
import glob
import inspect
import json
import os
import socket
from collections import Counter
from typing import TYPE_CHECKING, Iterable, TypedDict

import salt.key
import salt.utils.crypt
import salt.wheel.key
from salt.exceptions import CommandExecutionError, SaltInvocationError
from salt.utils.functools import namespaced_function
from salt.utils.sanitizers import clean

if TYPE_CHECKING:
    __opts__: dict[str, object]

    def gen(id_: str | None = None, keysize: int = 2048) -> dict[str, str]: ...


__func_alias__ = {"list_": "list", "key_str": "print"}

ACCEPTED, PENDING, REJECTED, DENIED = FOLDERS = ("minions", "minions_pre", "minions_rejected", "minions_denied")

# In seconds. The frontend gives up sooner, and says why.
PATIENCE = 120


class _Key(TypedDict):
    id: str
    folder: str
    text: str


class _Request(TypedDict):
    action: str
    id: str
    public_key: str


class _Reply(TypedDict, total=False):
    error: str
    keys: list[_Key]
    # One for each request, and empty for one that was carried out.
    refusals: list[str]


def _call(message: dict[str, object]) -> _Reply:
    path = os.path.join(str(__opts__["cachedir"]), "fleetpki.sock")
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(PATIENCE)
        try:
            link.connect(path)
        except OSError as error:
            raise CommandExecutionError(
                f"fleetpki: cannot reach the frontend at {path}: {error}; start it, and call as the master's user"
            ) from None
        try:
            link.sendall(json.dumps(message).encode() + b"\n")
            with link.makefile("rb") as lines:
                reply: _Reply = json.loads(lines.readline())
        except (OSError, ValueError):
            raise CommandExecutionError(
                "fleetpki: the frontend did not answer, so the outcome is unknown; see that it runs, and call again"
            ) from None
    if reply.get("error"):
        raise CommandExecutionError(f"fleetpki: {reply['error']}")
    return reply


def _globs(match: object) -> list[str]:
    # YAML makes a number of an id such as 42.
    return [str(item) for item in match] if isinstance(match, (list, tuple)) else str(match).split(",")


def _find(globs: list[str], texts: bool = False, changing: bool = False) -> list[_Key]:
    keys = _call({"call": "keys", "globs": globs, "texts": texts, "changing": changing}).get("keys", [])
    return sorted(keys, key=lambda key: key["id"].lower())


def _ids(keys: Iterable[_Key]) -> dict[str, list[str]]:
    ids: dict[str, list[str]] = {}
    for key in keys:
        if key["id"] not in ids.setdefault(key["folder"], [])[-1:]:
            ids[key["folder"]].append(key["id"])
    return ids


def _decide(requests: list[_Request]) -> None:
    if not requests:
        return
    outcomes = list(zip(requests, _call({"call": "decide", "requests": requests})["refusals"]))
    refused = {request["id"]: why for request, why in outcomes if why}
    if not refused:
        return
    lines = list(refused.values())
    if done := sorted({request["id"] for request in requests} - set(refused)):
        lines.append(f"The request was carried out only for {', '.join(done)}.")
    raise CommandExecutionError("fleetpki: " + "\n".join(lines))


def _change(action: str, wanted: dict[str, list[str]], folders: dict[str, bool]) -> dict[str, list[str]]:
    """Act on the keys in some folders that match those folders' globs, and return what matches afterwards."""
    globs = sorted({pattern for patterns in wanted.values() for pattern in patterns})
    exact = {folder: set(patterns) for folder, patterns in wanted.items()}
    wild = {folder: [g for g in patterns if glob.escape(g) != g] for folder, patterns in wanted.items()}
    keys = _find(globs, texts=True, changing=True)
    chosen = [
        key
        for key in keys
        if folders.get(key["folder"])
        and (
            glob.escape(key["id"]) in exact.get(key["folder"], ())
            or any(fnmatch.fnmatchcase(key["id"], pattern) for pattern in wild.get(key["folder"], ()))
        )
    ]
    if not chosen:
        return _ids(keys)
    requests: list[_Request] = [{"action": action, "id": key["id"], "public_key": key["text"]} for key in chosen]
    if action == "accept":
        counts = Counter(key["id"] for key in chosen)
        for request, key in zip(requests, chosen):
            # Told of no key, the authority takes the one that waits, and never chooses between rivals.
            if key["folder"] == PENDING or counts[key["id"]] > 1:
                request["public_key"] = ""
    _decide(requests)
    return _ids(_find(globs))


def _anywhere(match: object) -> dict[str, list[str]]:
    return dict.fromkeys(FOLDERS, _globs(match))


def _exactly(match: object) -> dict[str, list[str]]:
    if not isinstance(match, dict) or not all(isinstance(ids, (list, tuple)) for ids in match.values()):
        raise SaltInvocationError("match must map folders to lists of ids, such as {'minions_pre': ['web1']}")
    return {folder: [glob.escape(str(id_)) for id_ in ids] for folder, ids in match.items()}


def list_(match: str) -> dict[str, list[str]]:
    """List the keys in one state: accepted, unaccepted (or pre), rejected, denied or all."""
    if match.startswith("all"):
        return list_all()
    if match.startswith(("acc", "rej")):
        # These are files on this master, so they need no frontend.
        with salt.key.get_key(__opts__) as stock:
            return dict(stock.list_status(match))
    for prefixes, folder in ((("pre", "un"), PENDING), (("den",), DENIED)):
        if match.startswith(prefixes):
            return {folder: _ids(_find(["*"])).get(folder, [])}
    return {}


def list_all() -> dict[str, list[str]]:
    """List all keys, with those that wait at the authority."""
    with salt.key.get_key(__opts__) as stock:
        return {**{folder: [] for folder in FOLDERS}, **_ids(_find(["*"])), **stock.local_keys()}


def name_match(match: object) -> dict[str, list[str]]:
    """List the keys whose ids match a glob."""
    return _ids(_find(_globs(match)))


if hasattr(salt.wheel.key, "glob_match"):

    def glob_match(match: object) -> dict[str, list[str]]:
        """List the keys whose ids match a glob."""
        return name_match(match)


def key_str(match: object) -> dict[str, dict[str, str]]:
    """Return the public keys whose ids match a glob."""
    texts: dict[str, dict[str, str]] = {}
    for key in _find(_globs(match), texts=True):
        texts.setdefault(key["folder"], {})[key["id"]] = key["text"]
    return texts


def finger(match: object, hash_type: str | None = None) -> dict[str, dict[str, str]]:
    """Return the fingerprints of the keys whose ids match a glob, as `salt-call key.finger` prints them."""
    sum_type = hash_type or __opts__["hash_type"]

    def of(text: str) -> str:
        body = [line for line in text.splitlines() if line.strip()][1:-1]
        return str(salt.utils.crypt.pem_finger(key="\n".join([*body, ""]).encode(), sum_type=sum_type))

    found = {folder: {id_: of(text) for id_, text in texts.items()} for folder, texts in key_str(match).items()}
    with salt.key.get_key(__opts__) as stock:
        globs = _globs(match)
        if own := [name for name in stock.local_keys()["local"] if any(fnmatch.fnmatch(name, g) for g in globs)]:
            found["local"] = stock.finger(own, sum_type)["local"]
    return found


def accept(match: object, include_rejected: bool = False, include_denied: bool = False) -> dict[str, list[str]]:
    """Ask to accept the waiting keys whose ids match a glob."""
    return _change("accept", _anywhere(match), {PENDING: True, REJECTED: include_rejected, DENIED: include_denied})


def accept_dict(match: object, include_rejected: bool = False, include_denied: bool = False) -> dict[str, list[str]]:
    """Ask to accept the keys of a map such as {'minions_pre': ['web1']}."""
    return _change("accept", _exactly(match), {PENDING: True, REJECTED: include_rejected, DENIED: include_denied})


def reject(match: object, include_accepted: bool = False, include_denied: bool = False) -> dict[str, list[str]]:
    """Ask to reject the waiting keys whose ids match a glob."""
    return _change("reject", _anywhere(match), {PENDING: True, ACCEPTED: include_accepted, DENIED: include_denied})


def reject_dict(match: object, include_accepted: bool = False, include_denied: bool = False) -> dict[str, list[str]]:
    """Ask to reject the keys of a map such as {'minions_pre': ['web1']}."""
    return _change("reject", _exactly(match), {PENDING: True, ACCEPTED: include_accepted, DENIED: include_denied})


def delete(match: object) -> dict[str, list[str]]:
    """Ask to delete the keys whose ids match a glob."""
    return _change("delete", _anywhere(match), dict.fromkeys(FOLDERS, True))


def delete_dict(match: object) -> dict[str, list[str]]:
    """Ask to delete the keys of a map such as {'minions': ['web1']}."""
    return _change("delete", _exactly(match), dict.fromkeys(FOLDERS, True))


def gen_accept(id_: str, keysize: int = 2048, force: bool = False) -> dict[str, str]:
    """Make a key pair, and ask to accept it. Without force, return nothing if the id has an accepted key."""
    id_ = clean.id(str(id_))
    if not force and ACCEPTED in _ids(_find([glob.escape(id_)], changing=True)):
        return {}
    # Given an id, Salt 3006 would use the files of that name in the pki_dir.
    pair = gen(keysize=keysize)
    _decide([{"action": "accept", "id": id_, "public_key": pair["pub"]}])
    return pair


# This file hides Salt's own, so it takes over the functions that touch no minion's key.
_own = set(globals())
for _name, _function in inspect.getmembers(salt.wheel.key, inspect.isfunction):
    if _function.__module__ == salt.wheel.key.__name__ and _name not in _own:
        globals()[_name] = namespaced_function(_function, globals())
