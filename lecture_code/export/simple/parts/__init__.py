"""What several short versions share. An export includes what it uses."""
