"""The worker's side of uses: observes the files, programs and variables that a call reads.

`hooks` tells the `recorder` of each. The controller's side, which stores and compares them, is
`ranktide.orchestrator.resume.uses`.
"""
