"""Real workers with random faults under a real daemon, judged from the workers' own records."""
