"""Ray's private modules, which exist only under the alias.

Each row names the module that supplies one. Parent packages that localray lacks are made up.
"""

PRIVATE_PATHS = {
    "ray._common.network_utils": "localray.compat.network_utils",
    "ray._raylet": "localray.compat.raylet",
}
