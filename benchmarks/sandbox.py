"""Keep engines off the network, and away from the user's files and clusters.

Left alone, Ray listens on every interface, reports usage, and asks the cloud metadata addresses
where it runs. Every engine gets the same sandbox, so that none is favoured.
"""

import os
import site
import subprocess
from functools import cache
from pathlib import Path


def environment(home: Path) -> dict[str, str]:
    """Prepare the empty directory `home`, and return an environment that lives in it."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # Ray then skips the metadata look-up.
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Engines run with default settings, and from bytecode as an installed package does.
        if not name.startswith(("RAY_", "LOCALRAY_", "DASK_", "PYTHONDONTWRITEBYTECODE"))
    }
    return {
        **inherited,
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray bind loopback only, on Linux too.
        # On a small machine, Ray Serve would kill its proxy for taking 15 s to start.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
        # Interpreters and packages under the real home must still be found.
        "PYENV_ROOT": os.environ.get("PYENV_ROOT", str(Path.home() / ".pyenv")),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@cache
def network_namespace() -> tuple[str, ...]:
    """A command prefix that leaves only loopback, or none where that is not permitted."""
    for unshare in (("unshare", "--net"), ("unshare", "--net", "--map-root-user")):
        prefix = (*unshare, "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh")
        try:
            subprocess.run([*prefix, "true"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return prefix
    return ()
