"""Salt's manage runner, with a `down` that fails when a key was not removed.

`fleetpki setup salt` installs this file, and replaces any change to it.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import salt.runners.manage
import salt.wheel
from salt.exceptions import CommandExecutionError
from salt.utils.functools import namespaced_function

if TYPE_CHECKING:
    __opts__: dict[str, object]

    def status(**arguments: object) -> dict[str, list[str]]: ...


def down(
    removekeys: bool = False,
    tgt: object = "*",
    tgt_type: str = "glob",
    timeout: int | None = None,
    gather_job_timeout: int | None = None,
) -> list[str]:
    """List the minions that do not answer this master. With removekeys=True, ask to delete their keys.

    CLI Example:

    .. code-block:: bash

        salt-run manage.down tgt='web*' removekeys=True
    """
    found = status(output=False, tgt=tgt, tgt_type=tgt_type, timeout=timeout, gather_job_timeout=gather_job_timeout)
    silent = found.get("down", [])
    if removekeys and silent:
        # Salt's own makes a call for each, and ignores the outcome. One call is one change of the session key.
        outcome = salt.wheel.Wheel(__opts__).cmd(
            "key.delete_dict", kwarg={"match": {"minions": silent}}, print_event=False, full_return=True
        )
        if not outcome["success"]:
            raise CommandExecutionError(str(outcome["return"]).split("CommandExecutionError: ", 1)[-1].strip())
    return silent


# This file hides Salt's own, so it takes over all other functions.
_own = set(globals())
for _name, _function in inspect.getmembers(salt.runners.manage, inspect.isfunction):
    if _function.__module__ == salt.runners.manage.__name__ and _name not in _own:
        globals()[_name] = namespaced_function(_function, globals())
