"""Jobs on every image of a directory."""
