"""The reduction and scan schedulers."""
