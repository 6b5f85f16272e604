"""What only some methods need. A modeling file holds those that its method uses."""
