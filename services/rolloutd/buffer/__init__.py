"""The buffer service: decides what to generate, keeps it in Redis and hands out batches.

A group's way through this package: `prompts` draws it, `rules.admission` lets it start,
`rules.lifecycle` leases it and takes its reports, `rules.delivery` puts it in a batch, and `api`
sends it. `scheduler` runs those steps, and `store` commits each before anyone hears of it.
"""
