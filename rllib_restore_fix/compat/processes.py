"""The processes of the Ray node that this process started or is connected to."""

import socket

import ray

_CONNECT_TIMEOUT_S = 1.0


def has_ray_died() -> bool:
    """Return whether this process is connected to Ray, and its raylet or the GCS server accepts no connection.

    It makes no call to Ray, which would retry for a minute and then end the process with exit code 1.
    """
    node = ray._private.worker._global_node
    if node is None:
        return False
    gcs_host, _, gcs_port = node.gcs_address.rpartition(":")
    try:
        for host, port in ((gcs_host.strip("[]"), gcs_port), (node.node_ip_address, node.node_manager_port)):
            socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S).close()
    except OSError:
        return True
    return False
