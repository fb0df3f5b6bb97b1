"""How addresses are written, and the names of the sockets in a process's directory."""

LOCAL_IP = "127.0.0.1"  # In the address of a private runtime too, though nothing listens there.
STREAMS = b"streams"  # What another host asks a node for, to copy blobs. It has no Unix socket.
# A variable for the job server: the descriptor on which it serves HTTPS, and the host's name there.
JOBS_TLS = "LOCALRAY_JOBS_TLS"


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def control_socket(directory: bytes) -> bytes:
    return directory + b"/control"


def node_socket(directory: bytes) -> bytes:
    return directory + b"/node"


def arena_socket(directory: bytes) -> bytes:
    """Hands the arena's descriptor to whoever connects."""
    return directory + b"/arena"


def notes_pipe(directory: bytes) -> bytes:
    return directory + b"/notes"


def worker_socket(directory: bytes, worker: bytes) -> bytes:
    return directory + b"/w" + worker[:8].hex().encode()


def handover_socket(path: bytes) -> bytes:
    """Where the owner of a socket is handed the connections that came for it from other hosts."""
    return path + b".door"
