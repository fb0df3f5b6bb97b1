"""`ray._raylet`: the classes of ids, refs and generators."""

from localray.client.calls.generator_items import DynamicObjectRefGenerator
from localray.client.generators import ObjectRefGenerator
from localray.client.refs import ObjectID, ObjectRef
from localray.core.ids import ActorID, BaseID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID

__all__ = [
    "ActorID",
    "BaseID",
    "DynamicObjectRefGenerator",
    "JobID",
    "NodeID",
    "ObjectID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "TaskID",
    "WorkerID",
]
