"""Both commands. The only place that knows click or a terminal."""
