"""Results as text and as pictures. All text is ASCII, so it shows on any terminal."""
