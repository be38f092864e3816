"""The buffer service: decides what to generate, keeps it in Redis and hands out batches.

A group's way through this package: `datasets` draws its prompt, `rules.admission` lets it start,
`rules.lifecycle` leases it and applies its reports, `rules.delivery` puts it in a batch, and `api`
sends it. `loop` runs those steps, and `store` commits them. `api` calls only the facade in `run`.
"""
