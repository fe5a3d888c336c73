from ranktide.workers.protocol.messages import GangPlan, NodePlacement
from ranktide.workers.rank.torchrun_env import Rendezvous


def plan(*gpus_by_node):
    placements = [NodePlacement("node", [[]] * len(gpus), gpus, 1, False) for gpus in gpus_by_node]
    return GangPlan(7, placements, cpus_per_rank=1, command=True)


def test_a_rank_on_the_second_of_two_uneven_nodes():
    variables = Rendezvous(plan([[]], [[], []]), "127.0.0.1", given=["MASTER_PORT"]).of_rank(2)
    assert variables == {
        "RANK": "2",
        "WORLD_SIZE": "3",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "1",
        "GROUP_WORLD_SIZE": "2",
        "ROLE_NAME": "default",
        "ROLE_RANK": "2",
        "ROLE_WORLD_SIZE": "3",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": "ranktide-7",
    }


def test_a_lone_rank_with_several_gpus_is_left_to_start_its_own_processes():
    assert Rendezvous(plan([["0", "1"]]), "127.0.0.1", given=[]).of_rank(0) == {}
