"""From a source checkpoint to an exported folder or Hub repository."""
