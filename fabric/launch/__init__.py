"""Starting and stopping pools."""
