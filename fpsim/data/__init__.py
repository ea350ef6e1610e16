"""Where input comes from: seeded generators, and the files that people really have."""
