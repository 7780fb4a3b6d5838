"""Finding, reading and drawing scans and masks."""
