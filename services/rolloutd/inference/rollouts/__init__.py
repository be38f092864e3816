"""A leased group's work: a `job` runs each rollout's agent, whose turns `generation` samples."""
