"""What each stored format looked like. A numbered folder never changes once it is released."""
