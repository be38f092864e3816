"""Queries. `syntax` parses one, `groups` answers it, and `rows` pages through a task's rows.
`past` puts one to the history, as the condition that `sql` makes of it.

One evaluator serves the live run and checkpoints alike, since a leader holds every record in memory
and a checkpoint has no more groups than a leader does.
"""
