"""The scheduler of scans."""
