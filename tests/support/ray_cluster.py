"""The process behind `RayCluster`. It takes one command a line, and ends the cluster when its input closes."""

import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    # A dead node is noticed in about two seconds.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 400, "health_check_failure_threshold": 4}
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": quick}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    nodes = {}
    try:
        for line in sys.stdin:
            match line.split():
                case ["add", cpus]:
                    node = cluster.add_node(num_cpus=int(cpus))
                    nodes[answer := node.node_id] = node
                case ["kill", answer]:
                    cluster.remove_node(nodes.pop(answer), allow_graceful=False)
                case _:
                    answer = cluster.address
            print("answer", answer, flush=True)
    finally:
        cluster.shutdown()
