"""`ray._raylet`: the id classes."""

from localray.client.refs import ObjectID, ObjectRef
from localray.core.ids import ActorID, BaseID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID

__all__ = [
    "ActorID",
    "BaseID",
    "JobID",
    "NodeID",
    "ObjectID",
    "ObjectRef",
    "PlacementGroupID",
    "TaskID",
    "WorkerID",
]
