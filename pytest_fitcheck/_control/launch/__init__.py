"""Starting the children that record, talking to them, and ending them."""
