"""The environments that come with Tinsmith. `envs.registry` maps their ids to them."""
