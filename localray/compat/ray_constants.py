"""`ray._private.ray_constants`."""

REMOVED_NODE_ERROR = "node_removed"  # The type of the error that a node's sudden death publishes.
PROCESS_TYPE_RAYLET = "raylet"  # The daemon's key in `Node.all_processes`.
REDIS_DEFAULT_PASSWORD = ""  # Modin passes it to `init`, where it has no effect.
GLOBAL_GRPC_OPTIONS = ()  # There is no gRPC to configure.
