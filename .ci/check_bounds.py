"""Fails unless each dependency has a lower bound, and those of these extras are installed at it.

A resolver picks a later version in silence when another package needs one, and then the bound
would go untested.
"""

import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version


def faults(extras):
    for requirement in map(Requirement, metadata.requires("localray")):
        name, marker = requirement.name, requirement.marker
        bounds = [it.version for it in requirement.specifier if it.operator in (">=", "==")]
        is_wanted = not marker or any(marker.evaluate({"extra": extra}) for extra in extras)
        if not bounds:
            yield f"{name} has no lower bound."
        elif is_wanted and Version(installed := metadata.version(name)) != Version(bounds[0]):
            yield f"{name}>={bounds[0]} is not tested, since {installed} was installed."


sys.exit("\n".join(sorted(set(faults(sys.argv[1].split(","))))) or None)
