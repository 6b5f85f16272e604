"""Loading an export, and running, verifying and inspecting it."""
