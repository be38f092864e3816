"""Each rollout's sandbox, which `lazy` starts, rebuilds and removes."""
