"""The files that `fpsim verify --record` writes."""
