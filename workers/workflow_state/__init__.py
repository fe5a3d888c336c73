"""The worker's side of the workflow's state: sets globals, settings and variables for each call.

The workflow's side, which finds that state, is `ranktide.orchestrator.workflow_state`.
"""
