"""What this process learns from its surroundings: time, settings, its launcher, forks and exit."""
