"""The controller's side of uses: the files, programs and variables that a call has read.

It writes them to the journal, and finds out in a later start whether they have changed. The
worker's side, which observes them, is `ranktide.workers.uses`.
"""
