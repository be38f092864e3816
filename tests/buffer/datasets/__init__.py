"""How rows are read. A numbered folder holds what that version of the reader made, and is fixed."""
