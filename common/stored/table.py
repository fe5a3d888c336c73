"""The names that stored data has for Ranktide's own classes, functions and attributes.

A stored name never changes, and is never given to another thing. It is the place, below
`ranktide.`, where the thing was defined when it was first released.

- When you move or rename a thing, give its row `at="new.module:NewName"`.
- When you rename an attribute or a method, write `stored=new` in `attributes` or `methods`.
- Give a new attribute a default in its class, and leave it out of the row. It is stored only where
  it has another value, so old keys hold and old pickles open.
- Give a row to each new public name, and to whatever a public value holds.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Row(NamedTuple):
    stored: str
    at: str = ""
    """Where it is defined today, if that is elsewhere."""
    attributes: str = ""
    """Those that its instances are stored with, in their order."""
    methods: str = ""
    """Those that have been renamed."""
    code: Mapping[tuple[int, int], str] | None = None
    """For a task of ours, what stands for its code in keys, by the version of Python.

    A later Python takes the last. Change them when an edit changes the task's results.
    """


ROWS = (
    Row("checkpoints.checkpointer:Checkpointer"),
    Row("checkpoints.errors:CheckpointLost"),
    Row("checkpoints.errors:CheckpointMismatch"),
    Row("checkpoints.errors:OtherFormat"),
    Row("checkpoints.errors:Preempted"),
    Row("checkpoints.errors:Unreadable"),
    Row("checkpoints.housekeeping:free_memory", at="checkpoints.memory.housekeeping:free_memory"),
    Row("checkpoints.plain:Pickled", at="checkpoints.state.plain:Pickled", attributes="data"),
    Row("checkpoints.reading:load", at="checkpoints.disk.reader:load"),
    Row("checkpoints.team:Abandoned", at="checkpoints.ranks.group:Abandoned"),
    Row("checkpoints.wrappers:Replicated", attributes="value"),
    Row("checkpoints.wrappers:Shard", attributes="offset shape value"),
    Row("collectives.background:Handle"),
    Row("collectives.communicator:Communicator"),
    Row("collectives.errors:CollectiveMismatch"),
    Row("collectives.errors:CollectiveTimeout"),
    Row("collectives.errors:RankLeft"),
    Row("collectives.torch:compress_gradients"),
    Row("collectives.torch:init_process_group"),
    Row("collectives.torch:node_mesh"),
    Row("orchestrator.axes:Choices", attributes="values"),
    Row("orchestrator.axes:Range", attributes="low high"),
    Row("orchestrator.axes:_Distribution", attributes="distribution"),
    Row("orchestrator.ensemble:Ensemble"),
    Row("orchestrator.errors:DependencyFailed"),
    Row("orchestrator.errors:RemoteTraceback"),
    Row("orchestrator.errors:RunError"),
    Row("orchestrator.errors:Stopped", attributes="message"),
    Row("orchestrator.errors:TaskHung"),
    Row("orchestrator.errors:TaskTimeout"),
    Row("orchestrator.errors:Unschedulable"),
    Row("orchestrator.errors:WorkerLost"),
    Row("orchestrator.points:Grid", attributes="axes levels"),
    Row("orchestrator.points:Sample", attributes="axes blocks readers"),
    Row("orchestrator.points:random_blocks"),
    Row("orchestrator.points:sobol_blocks"),
    Row("orchestrator.points:stored_blocks"),
    Row("orchestrator.report.frames:read_metrics"),
    Row("orchestrator.run:Run"),
    Row("orchestrator.space:Design", attributes="_source _points_from _numbers"),
    Row("orchestrator.space:Space", attributes="_axes"),
    Row(
        "orchestrator.statistics:statistics",
        code={
            (3, 11): "53b33598ec15e0607cd7a81df64e792c",
            (3, 12): "3927edc53a5b8a7c7a92f5374fe68dcf",
            (3, 13): "f8856f0a9b41c25487eb10852e3f976f",
            (3, 14): "edf1439086088895178c2ae8e0dc6988",
            (3, 15): "375b764d6519545f5f5c89424514c726",
        },
    ),
    Row("orchestrator.status:BufferStatus"),
    Row("orchestrator.status:CheckpointStatus"),
    Row("orchestrator.status:FailureGroup"),
    Row("orchestrator.status:Holder"),
    Row("orchestrator.status:Metric"),
    Row("orchestrator.status:NodeStatus"),
    Row("orchestrator.status:Pace"),
    Row("orchestrator.status:Save"),
    Row("orchestrator.status:Status"),
    Row("orchestrator.status:StreamStatus"),
    Row("orchestrator.status:Tally"),
    Row("orchestrator.status:Wait"),
    Row("orchestrator.stream:Stream"),
    Row("orchestrator.tables:read_table"),
    Row("orchestrator.task:Task"),
    Row("orchestrator.task:_decorate"),
    Row("orchestrator.task:_function_of"),
    Row("orchestrator.task:command"),
    Row("orchestrator.task:task"),
    Row("orchestrator.workflow:Workflow", attributes="function name _parameters"),
    Row("orchestrator.workflow:workflow"),
    Row("slurm.commands:NotInstalled"),
    Row("slurm.commands:UnknownJob"),
    Row("slurm.errors:MpiNotFound", at="common.launch.errors:MpiNotFound"),
    Row("slurm.errors:QueryFailed"),
    Row("slurm.errors:SlurmError"),
    Row("slurm.errors:UnsupportedLayout"),
    Row("streams.blocks:Block", attributes="offset shape value"),
    Row("streams.buffers:Fifo", attributes="capacity"),
    Row("streams.buffers:Firo", attributes="capacity threshold seed"),
    Row("streams.buffers:Reservoir", attributes="capacity threshold min_uses max_uses seed"),
    Row("streams.datasets.dataset:Dataset"),
    Row("streams.datasets.dataset:open_dataset"),
    Row("streams.datasets.errors:DatasetDamaged"),
    Row("streams.datasets.errors:DatasetUnwritable"),
    Row("streams.datasets.reading:FieldArray", attributes="_layout _field shape dtype ndim"),
    Row(
        "streams.datasets.reading:Layout",
        at="streams.datasets.reading:RowLayout",
        attributes="folder shards shard start edges",
    ),
    Row("streams.datasets.settings:Keep", attributes="compress error"),
    Row("streams.errors:ReaderLost"),
    Row("streams.errors:StreamError"),
    Row("streams.moments:Summary", attributes="count mean variance minimum maximum"),
    Row("streams.reader:Reader"),
    Row("streams.samples:Batch", attributes="index member"),
    Row("streams.samples:Sample", attributes="index member"),
    Row("streams.schema:Field", attributes="name dtype shape"),
    Row("streams.writer:CollectingWriter"),
    Row("streams.writer:Writer"),
    Row("workers.classes:set_state", at="workers.pickling.classes:set_state"),
    Row("workers.errors:CommandFailed", attributes="returncode"),
    Row("workers.errors:Permanent"),
    Row("workers.errors:RemoteError"),
    Row("workers.programs:Completed", at="workers.programs.execute:Completed"),
    Row("workers.seat:WrongWorld", at="workers.rank.runtime:WrongWorld"),
    Row("workers.task_context:Context"),
    Row("workers.task_context:context"),
    Row("workers.tensors:rebuild_jax_array", at="workers.pickling.tensors:rebuild_jax_array"),
    Row("workers.training.outer:DiLoCo"),
    Row("workers.training.parallel:data_parallel"),
    Row("workers.training.parallel:device_mesh"),
    Row("workers.training.parallel:join_ranks"),
    Row("workers.training.slow_links:diloco"),
    Row("workers.values:rebuild_exception", at="workers.pickling.values:rebuild_exception"),
    Row("workers.values:workflow_attribute", at="workers.pickling.values:workflow_attribute"),
)
