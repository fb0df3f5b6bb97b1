"""Control's part of the portability check. Only a driver knows whether the check is on."""

from collections.abc import Iterable

from localray.control.records import ClientRecord
from localray.protocol.messages import Unportable

_OUTLIVED = Unportable(
    "An object was read after the process that created it had ended. On Ray it is lost with that "
    "process, and the read raises OwnerDiedError. Return the value instead of its ref, or keep "
    "the creator alive."
)


def relay(client: ClientRecord, finding: Unportable) -> None:
    if driver := client.job.driver:
        driver.send(finding)


def check_reads(reader: ClientRecord, creators: Iterable[ClientRecord | None]) -> None:
    """Report each of the objects' `creators` that has ended, once, to the reader's driver."""
    for creator in creators:
        if creator and creator.has_lost_objects_on_ray:
            creator.has_lost_objects_on_ray = False
            relay(reader, _OUTLIVED)
