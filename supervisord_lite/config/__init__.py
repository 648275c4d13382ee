"""TOML to frozen, typed specs."""
