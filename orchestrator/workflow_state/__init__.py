"""The workflow's side of its state: finds what it has set in modules, libraries and variables.

`task_state` gathers that for one task. The worker's side, which puts it in force for each call, is
`ranktide.workers.workflow_state`.
"""
